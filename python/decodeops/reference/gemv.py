"""Products with 16-bit and 4-bit weights."""

import math
from typing import Any

import torch
from torch import Tensor

from decodeops.reference.codes import SCALE_BLOCK
from decodeops.reference.fusions import Fused
from decodeops.reference.quantize import dequantize_fp4, dequantize_int4


def product(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """x @ weight.mT. A BLAS orders its sums by the shapes and by the alignment of each row."""
    if not batch_invariant or x.dim() == 1 or x.numel() == 0:
        return x.contiguous() @ weight.mT
    matrices = weight if weight.dim() == 3 else [weight] * len(x)
    parts = zip(x, matrices, strict=True)
    return torch.stack([product(part.clone(), matrix, batch_invariant) for part, matrix in parts])


def scaled_x(x: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values that an 8-bit x stands for, or those of a float one, which no scale changes."""
    if scales is None or x.element_size() > 1:
        return x.to(dtype)
    scales = scales.float()
    if scales.dim() < x.dim():
        scales = scales[..., None]
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=-1)[..., : x.shape[-1]]
    return x.to(dtype) * scales


def result_dtype(x: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (torch.bfloat16 if x.element_size() == 1 else x.dtype)


def gemv(
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    **fusions: Any,
) -> Tensor:
    """x @ weight.T + bias."""
    fused = Fused(**fusions)
    x = fused.normalized(x)
    dtype = torch.promote_types(x.dtype, torch.float32)
    out = product(x.to(dtype), weight.to(dtype).contiguous(), batch_invariant)
    if bias is not None:
        out = out + bias
    return fused.finished(out, out_dtype or x.dtype)


def gemv_int4(
    weight: Tensor,
    scales: Tensor,
    x: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_perm: Tensor | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    **fusions: Any,
) -> Tensor:
    """(x * x_scales)[..., x_perm] @ w.T + bias."""
    fused = Fused(**fusions)
    x = fused.normalized(x)
    out_dtype = result_dtype(x, out_dtype)
    dtype = torch.promote_types(out_dtype, torch.float32)
    x = scaled_x(x, x_scales, dtype)
    if x_perm is not None:
        exists = (x_perm >= 0) & (x_perm < x.shape[-1])
        x = x[..., x_perm * exists].masked_fill(~exists, math.nan)
    matrix = dequantize_int4(weight, scales, zeros, group_size=group_size, out_dtype=dtype)
    out = product(x, matrix, batch_invariant)
    if bias is not None:
        out = out + bias
    return fused.finished(out, out_dtype)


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
    **fusions: Any,
) -> Tensor:
    """alpha * (x @ w.T) + bias. For an FP4 x, it is `out_dtype` that asks for float64."""
    fused = Fused(**fusions)
    x = fused.normalized(x)
    out_dtype = out_dtype or (x.dtype if x_scales is None else torch.float16)
    dtype = torch.promote_types(out_dtype, torch.float32)
    x = x.to(dtype) if x_scales is None else dequantize_fp4(x, x_scales, out_dtype=dtype)
    out = product(x, dequantize_fp4(weight, weight_scales, out_dtype=dtype), batch_invariant)

    def for_each_row(values: Tensor) -> Tensor:
        """From [L, N], or what broadcasts to it, to what broadcasts to `out`."""
        return torch.atleast_2d(values)[:, None] if weight.dim() == 3 else values.flatten()

    if alpha is not None:
        out = out * for_each_row(alpha)
    if bias is not None:
        out = out + for_each_row(bias)
    return fused.finished(out, out_dtype)
