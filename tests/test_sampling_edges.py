"""Contract, point 8: ids are valid for any row, and the lowest index wins a tie."""

import math

import pytest
import torch

from support.tensors import FLOATS, short_name


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("columns", [3, 100352])
def test_degenerate_rows(backend, dtype, columns):
    logits = torch.full((5, columns), -math.inf, dtype=dtype)
    logits[1] = math.nan
    logits[2, -1] = -1
    logits[3, 1] = 0
    logits[4, [columns // 2, -1]] = 2
    assert backend.argmax(logits).tolist() == [0, 0, columns - 1, 1, columns // 2]
