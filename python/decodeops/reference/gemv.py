"""Products with 4-bit weights, and what the bits of each weight format mean."""

import math

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NVFP4_BLOCK = 16  # Inputs that share one scale


def unpack_int4(weight: Tensor) -> Tensor:
    """The int8 codes [N, K] in int32 words [N, K/8]: two's complement nibbles, lowest first."""
    if weight.dtype != torch.int32:
        raise ValueError(f"unpack_int4: weight must be int32, got {weight.dtype}")
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=weight.device)
    nibbles = ((weight[..., None] >> shifts) & 0xF).flatten(-2).to(torch.int8)
    return (nibbles ^ 8) - 8


def dequantize_int4(
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_size: int | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The matrix [N, K] of (code - zero) * scale."""
    codes = unpack_int4(weight).to(torch.promote_types(dtype, torch.float32))
    inputs = codes.shape[1]
    group = torch.arange(inputs, device=weight.device) // (group_size or inputs // scales.shape[1])
    if zeros is not None:
        codes = codes - zeros[:, group]
    return (codes * scales[:, group]).to(dtype)


def unpack_fp4(packed: Tensor) -> Tensor:
    """The fp32 values [..., K] in bytes [..., K/2]: e2m1 nibbles, lowest first, with the sign in bit 3."""
    if packed.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise ValueError(f"unpack_fp4: packed must be uint8 or float4_e2m1fn_x2, got {packed.dtype}")
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=packed.device)
    pairs = packed.view(torch.uint8).int()
    codes = torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes]


def dequantize_nvfp4(
    weight: Tensor, weight_scales: Tensor, alpha: Tensor | None = None, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The matrix [N, K], or matrices [L, N, K], of value * block scale * alpha."""
    block_scales = weight_scales.to(torch.promote_types(dtype, torch.float32))
    values = unpack_fp4(weight) * block_scales.repeat_interleave(NVFP4_BLOCK, dim=-1)
    return (values if alpha is None else values * alpha[..., None]).to(dtype)


def _product(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """x @ weight.mT. A BLAS orders its sums by the shapes and by the alignment of each row."""
    if not batch_invariant or x.dim() == 1 or x.numel() == 0:
        return x.contiguous() @ weight.mT
    matrices = weight if weight.dim() == 3 else [weight] * len(x)
    parts = zip(x, matrices, strict=True)
    return torch.stack([_product(part.clone(), matrix, batch_invariant) for part, matrix in parts])


def gemv(
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """x @ weight.T + bias."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    out = _product(x.to(dtype), weight.to(dtype).contiguous(), batch_invariant)
    if bias is not None:
        out = out + bias
    return out.to(out_dtype or x.dtype).contiguous()


def gemv_int4(
    weight: Tensor,
    scales: Tensor,
    x: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_perm: Tensor | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """x[..., x_perm] @ w.T + bias."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x_perm is not None:
        exists = (x_perm >= 0) & (x_perm < x.shape[-1])
        x = x[..., x_perm * exists].masked_fill(~exists, math.nan)
    out = _product(
        x.to(dtype), dequantize_int4(weight, scales, zeros, group_size, dtype=dtype), batch_invariant
    )
    if bias is not None:
        out = out + bias
    return out.to(x.dtype).contiguous()


def fp4_gemv(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    x_scales: Tensor | None = None,
    alpha: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    constant_weights: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """alpha * (x @ w.T) + bias. For an FP4 x, it is `out_dtype` that asks for float64."""
    out_dtype = out_dtype or (x.dtype if x_scales is None else torch.float16)
    dtype = torch.promote_types(out_dtype, torch.float32)
    x = x.to(dtype) if x_scales is None else dequantize_nvfp4(x, x_scales, dtype=dtype)
    out = _product(x, dequantize_nvfp4(weight, weight_scales, dtype=dtype), batch_invariant)

    def for_each_row(values: Tensor) -> Tensor:
        """From [L, N], or what broadcasts to it, to what broadcasts to `out`."""
        return torch.atleast_2d(values)[:, None] if weight.dim() == 3 else values.flatten()

    if alpha is not None:
        out = out * for_each_row(alpha)
    if bias is not None:
        out = out + for_each_row(bias)
    return out.to(out_dtype).contiguous()
