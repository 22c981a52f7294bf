"""PyTorch's 8-bit products. They are cuBLAS, but for scales by row, where torch may choose its own kernel."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.cases.scaled import Scaled, UnscaledSums
from benchmark.contenders import Call, RefusedError

LEAST_INT8_ROWS = 17
BLOCK_ROW_MULTIPLE = 4
BLOCK_K_MULTIPLE = 512


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """An engine could keep x in a padded buffer, so this is not timed."""
    return F.pad(tensor.float(), (0, 0, 0, rows - len(tensor))).to(tensor.dtype)


def _int8(case: Scaled, inputs: Any) -> Call:
    """It takes no scales, and is not charged for the kernel that would apply them."""
    x = _with_rows(inputs.x, max(case.m, LEAST_INT8_ROWS))

    def run(weight: Tensor, x: Tensor) -> UnscaledSums:
        return UnscaledSums(torch._int_mm(x, weight.T)[: case.m], inputs.x_scales, inputs.weight_scales)

    return Call(run, (inputs.weight, x), setting="without scales")


def _fp8(case: Scaled, inputs: Any, fast: bool) -> Call:
    weight, weight_scales, x, x_scales = inputs
    multiply = partial(torch._scaled_mm, out_dtype=case.dtype, use_fast_accum=fast)
    if case.scaling == "block":
        if case.k % BLOCK_K_MULTIPLE:
            raise RefusedError("cuBLAS reads the weight's scales as if a row had a multiple of 4")
        rows = -(-case.m // BLOCK_ROW_MULTIPLE) * BLOCK_ROW_MULTIPLE
        x, x_scales = _with_rows(x, rows), _with_rows(x_scales, rows).T.contiguous().T

    def run(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        return multiply(x, weight.T, x_scales, weight_scales.T)[: case.m]

    return Call(run, (weight, weight_scales, x, x_scales), setting="fast sums" if fast else "")


def cublas(case: Scaled, inputs: Any) -> Iterator[Call]:
    if case.operands == torch.int8:
        yield _int8(case, inputs)
        return
    yield _fp8(case, inputs, fast=False)
    if case.scaling != "block":
        yield _fp8(case, inputs, fast=True)
