"""Parameters that several families' tests share."""

import pytest
import torch

from support.tensors import FLOATS, short_name

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
either_mode = pytest.mark.parametrize("batch_invariant", [False, True], ids=["fastest", "invariant"])
with_fresh_compiler = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
]
# 2^32 + 1 would be a good index if only its low word were read.
FAR_OUT = [(torch.int32, -1), (torch.int32, 2**31 - 1), (torch.int32, -(2**31)), (torch.int64, 2**32 + 1)]
each_far_index = pytest.mark.parametrize(
    ("index", "value"), FAR_OUT, ids=[str(value) for _, value in FAR_OUT]
)
