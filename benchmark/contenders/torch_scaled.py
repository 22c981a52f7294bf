"""PyTorch's 8-bit products. They are cuBLAS, but for scales by row, where torch may choose its own kernel."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import decodeops
from benchmark.cases.gemv import LinearInputs
from benchmark.cases.scaled import Scaled, UnscaledSums
from benchmark.contenders import Call, RefusedError
from benchmark.contenders._eight_bit import scaled_call, static_scale

LEAST_INT8_ROWS = 17
BLOCK_ROW_MULTIPLE = 4
BLOCK_K_MULTIPLE = 512


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """An engine could keep x in a padded buffer, so this is not timed."""
    return F.pad(tensor.float(), (0, 0, 0, rows - len(tensor))).to(tensor.dtype)


def _int8(case: Scaled, inputs: LinearInputs) -> Call:
    """It takes no scales, and is not charged for the kernel that would apply them."""
    weights, x, x_scales = inputs

    def run(weight: Tensor, x: Tensor) -> UnscaledSums:
        return UnscaledSums(torch._int_mm(x, weight.T)[: case.m], x_scales, weights.scales)

    return Call(run, (weights.weight, _with_rows(x, max(case.m, LEAST_INT8_ROWS))), setting="without scales")


def _fp8(case: Scaled, inputs: LinearInputs, fast: bool) -> Call:
    """torch has no quantiser of one kernel, so a float x goes through that of decodeops."""
    if case.scaling == "block":
        if case.k % BLOCK_K_MULTIPLE:
            raise RefusedError("cuBLAS reads the weight's scales as if a row had a multiple of 4")
        rows = -(-case.m // BLOCK_ROW_MULTIPLE) * BLOCK_ROW_MULTIPLE
        x_scales = _with_rows(inputs.x_scales, rows).T.contiguous().T
        inputs = LinearInputs(inputs.weights, _with_rows(inputs.x, rows), x_scales)

    def multiply(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        out = torch._scaled_mm(
            x, weight.T, x_scales, weight_scales.T, out_dtype=case.dtype, use_fast_accum=fast
        )
        return out[: case.m]

    scale = static_scale(inputs.weights.scales).view(1) if case.scaling == "tensor" else None
    quantize = partial(decodeops.quantize_fp8, scale=scale)
    return scaled_call(case, inputs, multiply, quantize, "fast sums" if fast else "")


def cublas(case: Scaled, inputs: LinearInputs) -> Iterator[Call]:
    if case.operands == torch.int8:
        yield _int8(case, inputs)
        return
    yield _fp8(case, inputs, fast=False)
    if case.scaling != "block":
        yield _fp8(case, inputs, fast=True)
