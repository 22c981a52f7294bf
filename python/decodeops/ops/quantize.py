"""Conversions between floats and the 4-bit formats."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register
from decodeops.reference.codes import NVFP4_BLOCK


def dequantize_int4(
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_perm: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The matrix w for which `gemv_int4`, given the same arguments, computes `x @ w.T`.

    Args:
        weight: int32 [N, K/8]: signed 4-bit codes, lowest nibble first. K is a multiple of 32.
        scales: [N, groups], of any float dtype.
        zeros: int8, shaped as `scales`.
        group_size: The inputs that share a scale, a multiple of 32. It is K / groups by default.
        x_perm: [K]. Packed column k goes to column `x_perm[k]`. A column not named exactly once is NaN.
        out_dtype: That of `scales` by default.

    Returns:
        [N, K]: (code - zero) * scale, computed in fp32.
    """
    return torch.ops.decodeops.dequantize_int4.default(
        weight, scales, zeros, group_size=group_size, x_perm=x_perm, out_dtype=out_dtype
    )


def _dequantize_int4_fake(
    weight: Tensor, scales: Tensor, *args: object, out_dtype: torch.dtype | None = None, **options: object
) -> Tensor:
    return scales.new_empty((weight.shape[0], 8 * weight.shape[1]), dtype=out_dtype)


register("dequantize_int4", _dequantize_int4_fake, reference.dequantize_int4)


def dequantize_fp4(
    weight: Tensor,
    weight_scales: Tensor,
    alpha: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The matrix w, or a batch of them, for which `fp4_gemv` computes `x @ w.T`.

    Args:
        weight: uint8 or float4_e2m1fn_x2, [N, K/2] or [L, N, K/2]. K is a multiple of 32.
        weight_scales: Not swizzled. For NVFP4, float8_e4m3fn [..., N, K/16]. For MXFP4, uint8 or
            float8_e8m0fnu [..., N, K/32].
        alpha: fp32, broadcast to [L, N].
        out_dtype: bf16 by default, which holds value * scale exactly.

    Returns:
        [N, K] or [L, N, K]: value * scale * alpha, computed in fp32.
    """
    return torch.ops.decodeops.dequantize_fp4.default(weight, weight_scales, alpha, out_dtype=out_dtype)


def _dequantize_fp4_fake(weight: Tensor, *args: object, out_dtype: torch.dtype | None = None) -> Tensor:
    return weight.new_empty((*weight.shape[:-1], 2 * weight.shape[-1]), dtype=out_dtype or torch.bfloat16)


register("dequantize_fp4", _dequantize_fp4_fake, reference.dequantize_fp4)


def quantize_fp4(x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Rounds `x * global_scale` to NVFP4, as `fp4_gemv` takes it for `x` and `x_scales`.

    Args:
        x: Float [..., K]. K is a multiple of 32.
        global_scale: One fp32 value, at best 6 * 448 / (the largest magnitude of x). It is 1 by default.
            Divide `fp4_gemv`'s alpha by it.

    Returns:
        The codes, uint8 [..., K/2], and their scales, float8_e4m3fn [..., K/16]. A block that holds a NaN or
        an infinity gets a NaN scale.
    """
    return torch.ops.decodeops.quantize_fp4.default(x, global_scale)


def _quantize_fp4_fake(x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    *outer, inputs = x.shape
    codes = x.new_empty((*outer, inputs // 2), dtype=torch.uint8)
    return codes, x.new_empty((*outer, inputs // NVFP4_BLOCK), dtype=torch.float8_e4m3fn)


register("quantize_fp4", _quantize_fp4_fake, reference.quantize_fp4)
