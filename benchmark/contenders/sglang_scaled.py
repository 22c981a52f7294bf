"""sgl-kernel 0.4.5's products of 8-bit operands, with scales by row. It has none for block scales."""

from collections.abc import Iterator

import sgl_kernel
import torch
from torch import Tensor

from benchmark.cases.gemv import LinearInputs
from benchmark.cases.scaled import E4M3, Scaled
from benchmark.contenders import Call
from benchmark.contenders._eight_bit import scaled_call


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(x, dtype=E4M3), x.new_empty((len(x), 1), dtype=torch.float32)
    sgl_kernel.sgl_per_token_quant_fp8(x, *results)
    return results


def default(case: Scaled, inputs: LinearInputs) -> Iterator[Call]:
    op = sgl_kernel.int8_scaled_mm if case.operands == torch.int8 else sgl_kernel.fp8_scaled_mm

    def multiply(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        return op(x, weight.T, x_scales, weight_scales, case.dtype)

    yield scaled_call(case, inputs, multiply, _quantize)
