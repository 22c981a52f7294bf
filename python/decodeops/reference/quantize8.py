"""From floats to FP8 and INT8. Each step rounds to fp32, and the kernels give these very bits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.reference.codes import E4M3_MAX

INT8_MAX = 127
LEAST_MAGNITUDE = 2.0**-100  # Keeps a scale and its reciprocal normal


def _scales_for(largest: Tensor, limit: float, power_of_two: bool) -> Tensor:
    # On a GPU, torch would multiply by the reciprocal of a plain number, which rounds differently.
    scales = largest.clamp(min=LEAST_MAGNITUDE) / largest.new_tensor(limit)
    if power_of_two:
        fractions = scales.frexp().mantissa  # From 1/2 up to 1
        scales = scales.where(fractions == 0.5, scales / fractions)
    return scales.where(largest.isfinite(), math.nan).contiguous()


def _scaled(
    x: Tensor,
    limit: float,
    scale: Tensor | None,
    group_size: int | None,
    per_tensor: bool,
    power_of_two: bool,
) -> tuple[Tensor, Tensor]:
    """x times the reciprocals of its scales, kept within the limit, and those scales."""
    x, columns = x.float(), x.shape[-1]
    if scale is not None:
        scales = by_column = scale.reshape(1).clone(memory_format=torch.contiguous_format)
    elif per_tensor:
        largest = F.pad(x.abs().flatten(), (0, 1)).amax(dim=0, keepdim=True)  # Of no values, 0
        scales = by_column = _scales_for(largest, limit, power_of_two)
    else:
        size = min(group_size or columns, columns)
        groups = F.pad(x.abs(), (0, -columns % size)).unflatten(-1, (-1, size))
        scales = _scales_for(groups.amax(dim=-1), limit, power_of_two)
        by_column = scales.repeat_interleave(size, dim=-1)[..., :columns]
    return (x * by_column.reciprocal()).clamp(-limit, limit).contiguous(), scales


def quantize_fp8(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    group_size: int | None = None,
    per_tensor: bool = False,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    """The nearest e4m3 codes, and their scales."""
    values, scales = _scaled(x, E4M3_MAX, scale, group_size, per_tensor, power_of_two)
    return values.to(torch.float8_e4m3fn), scales


def quantize_int8(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    group_size: int | None = None,
    per_tensor: bool = False,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    """The nearest codes from -127 to 127, with 0 for NaN, and their scales."""
    values, scales = _scaled(x, INT8_MAX, scale, group_size, per_tensor, power_of_two)
    return values.nan_to_num().round().to(torch.int8), scales
