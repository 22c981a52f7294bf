"""Between floats and the 4-bit formats. The kernels give these very bits.

Each step rounds to fp32, unless `out_dtype` is float64.
"""

import math

import torch
from torch import Tensor

from decodeops.reference.codes import (
    E2M1_MAX,
    E4M3_MAX,
    MXFP4_BLOCK,
    NVFP4_BLOCK,
    pack_fp4,
    unpack_fp4,
    unpack_int4,
)


def dequantize_int4(
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_perm: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The matrix [N, K] of (code - zero) * scale, with column k moved to x_perm[k]."""
    out_dtype = out_dtype or scales.dtype
    codes = unpack_int4(weight).to(torch.promote_types(out_dtype, torch.float32))
    columns = torch.arange(codes.shape[1], device=weight.device)
    group = columns // (group_size or len(columns) // scales.shape[1])
    if zeros is not None:
        codes = codes - zeros[:, group]
    values = codes * scales[:, group]
    if x_perm is not None:
        targets, sources = x_perm.long().sort()
        first, end = (torch.searchsorted(targets, columns, right=right) for right in (False, True))
        values = values[:, sources[first % len(columns)]].masked_fill(end - first != 1, math.nan)
    return values.to(out_dtype).contiguous()


def dequantize_fp4(
    weight: Tensor,
    weight_scales: Tensor,
    alpha: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The matrix [N, K], or matrices [L, N, K], of value * block scale * alpha."""
    out_dtype = out_dtype or torch.bfloat16
    block = NVFP4_BLOCK
    if weight_scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        block, weight_scales = MXFP4_BLOCK, weight_scales.view(torch.float8_e8m0fnu)
    block_scales = weight_scales.to(torch.promote_types(out_dtype, torch.float32))
    values = unpack_fp4(weight) * block_scales.repeat_interleave(block, dim=-1)
    if alpha is not None:
        values = values * (alpha if weight.dim() == 3 else alpha.flatten())[..., None]
    return values.to(out_dtype).contiguous()


def quantize_fp4(x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and block scales of x * global_scale."""
    blocks = x.float().unflatten(-1, (-1, NVFP4_BLOCK))
    if global_scale is not None:
        blocks = blocks * global_scale
    largest = blocks.abs().amax(dim=-1)
    # On a GPU, torch would multiply by the reciprocal of a plain number, which rounds differently.
    scales = (largest / largest.new_tensor(E2M1_MAX)).clamp(max=E4M3_MAX)
    scales = scales.where(largest.isfinite(), math.nan).to(torch.float8_e4m3fn).contiguous()
    steps = scales.float()[..., None]
    return pack_fp4((blocks / steps).where(steps > 0, 0).flatten(-2)), scales
