"""The product with FP8 and INT8 weights."""

import torch
from torch import Tensor

from decodeops.reference.codes import SCALE_BLOCK
from decodeops.reference.gemv import finish, normalized, product, result_dtype, scaled_x


def scaled_weight(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that an 8-bit weight stands for."""
    rows, inputs = weight.shape[-2:]
    if scales.dim() == 1:
        scales = scales[:, None]
    if scales.dim() > 1 and scales.shape[-2] not in (1, rows):
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=-2)[..., :rows, :]
    if scales.dim() > 1 and scales.shape[-1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=-1)[..., :inputs]
    return (weight.to(dtype) * scales).contiguous()


def scaled_gemv(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    x_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """(x * x_scales) @ (weight * weight_scales).T + bias. It is `out_dtype` that asks for float64."""
    x = normalized(x, norm_weight, norm_eps)
    out_dtype = result_dtype(x, out_dtype)
    dtype = torch.promote_types(out_dtype, torch.float32)
    out = product(scaled_x(x, x_scales, dtype), scaled_weight(weight, weight_scales, dtype), batch_invariant)
    if bias is not None:
        out = out + (bias[:, None] if bias.dim() == 2 else bias)
    return finish(out, gated, residual, out_dtype)
