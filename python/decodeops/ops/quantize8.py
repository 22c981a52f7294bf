"""Conversions from floats to FP8 and INT8."""

from collections.abc import Callable

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register


def quantize_fp8(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    group_size: int | None = None,
    per_tensor: bool = False,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rounds x to FP8, as `scaled_gemv` takes it for `x` and `x_scales`. By default each row has a scale.

    Args:
        x: Float [..., K]. K is a multiple of 8.
        scale: One fp32 value to use for the whole tensor. Values beyond its range saturate.
        group_size: Finds a scale for each so many values of a row, a multiple of 8. The last may be fewer.
        per_tensor: Finds one scale for the whole tensor.
        power_of_two: Rounds the scales that it finds up to powers of two.

    Returns:
        The codes, float8_e4m3fn [..., K], and the fp32 scales that they are to be multiplied by: [..., 1],
        [..., groups], or [1] for the whole tensor. A scale that is found from NaN or infinity is NaN.
    """
    return torch.ops.decodeops.quantize_fp8.default(
        x, scale, group_size=group_size, per_tensor=per_tensor, power_of_two=power_of_two
    )


def quantize_int8(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    group_size: int | None = None,
    per_tensor: bool = False,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    """`quantize_fp8` with int8 codes from -127 to 127. Under a given `scale`, NaN becomes 0."""
    return torch.ops.decodeops.quantize_int8.default(
        x, scale, group_size=group_size, per_tensor=per_tensor, power_of_two=power_of_two
    )


def _fake_for(code: torch.dtype) -> Callable[..., tuple[Tensor, Tensor]]:
    def fake(
        x: Tensor,
        scale: Tensor | None = None,
        *,
        group_size: int | None = None,
        per_tensor: bool = False,
        power_of_two: bool = False,
    ) -> tuple[Tensor, Tensor]:
        groups = (x.shape[-1] + group_size - 1) // group_size if group_size else 1
        shape = (1,) if per_tensor or scale is not None else (*x.shape[:-1], groups)
        return x.new_empty(x.shape, dtype=code), x.new_empty(shape, dtype=torch.float32)

    return fake


register("quantize_fp8", _fake_for(torch.float8_e4m3fn), reference.quantize_fp8)
register("quantize_int8", _fake_for(torch.int8), reference.quantize_int8)
