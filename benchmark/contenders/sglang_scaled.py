"""sgl-kernel 0.4.5's products of 8-bit operands. It no longer has one for block scales."""

from collections.abc import Iterator
from typing import Any

import sgl_kernel
import torch
from torch import Tensor

from benchmark.cases.scaled import Batched, Scaled, W4a8, W4a8Inputs
from benchmark.contenders import Call


def _scaled(case: Scaled, inputs: Any) -> Call:
    multiply = sgl_kernel.int8_scaled_mm if case.operands == torch.int8 else sgl_kernel.fp8_scaled_mm

    def run(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        return multiply(x, weight.T, x_scales, weight_scales, case.dtype)

    return Call(run, inputs)


def _batched(case: Batched, inputs: Any) -> Call:
    def run(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        return sgl_kernel.bmm_fp8(x, weight.mT, x_scales, weight_scales, case.dtype)

    return Call(run, inputs)


def _qserve_codes(codes: Tensor) -> Tensor:
    outputs, inputs = codes.shape
    low, high = codes.view(outputs // 32, 2, 2, 8, inputs // 32, 2, 4, 4).permute(1, 0, 4, 3, 6, 5, 2, 7)
    return (low | high << 4).reshape(outputs, -1).view(torch.int8)


def _qserve_groups(values: Tensor) -> Tensor:
    return values.T.unflatten(1, (-1, 4, 8)).mT.flatten(1).contiguous()


def _w4a8(case: W4a8, inputs: W4a8Inputs) -> Call:
    codes, zeros, steps, scales, x, x_scales = inputs
    if case.has_groups:
        groups = _qserve_groups(-zeros * steps), _qserve_groups(steps)
        return Call(
            sgl_kernel.qserve_w4a8_per_group_gemm, (x, _qserve_codes(codes), *groups, scales, x_scales)
        )
    x_sums = (x.float().sum(dim=1) * x_scales).half()  # Its quantiser gives these, so they are not timed
    arguments = x, _qserve_codes(codes), scales, x_scales, zeros[:, 0] * scales, x_sums
    return Call(sgl_kernel.qserve_w4a8_per_chn_gemm, arguments)


def default(case: Scaled | Batched | W4a8, inputs: Any) -> Iterator[Call]:
    match case:
        case Scaled():
            yield _scaled(case, inputs)
        case Batched():
            yield _batched(case, inputs)
        case W4a8():
            yield _w4a8(case, inputs)
