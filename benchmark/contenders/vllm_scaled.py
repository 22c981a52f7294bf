"""vLLM 0.26's CUTLASS products of 8-bit operands."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import benchmark.contenders.vllm  # noqa: F401  Loads its ops
from benchmark.cases.scaled import Scaled
from benchmark.contenders import Call


def default(case: Scaled, inputs: Any) -> Iterator[Call]:
    def run(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        out = x.new_empty((case.m, case.n), dtype=case.dtype)
        torch.ops._C.cutlass_scaled_mm(out, x, weight.T, x_scales, weight_scales.T, None)
        return out

    # Its quantiser writes the scales of groups column by column.
    yield Call(run, (*inputs[:3], inputs.x_scales.T.contiguous().T))
