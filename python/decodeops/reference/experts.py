"""Products with the weights of routed experts."""

import torch
from torch import Tensor

from decodeops.reference.activation import silu_and_mul
from decodeops.reference.gemv import gemv
from decodeops.reference.moe import moe_combine
from decodeops.reference.quantize import dequantize_fp4, dequantize_int4

FP8_BLOCK = 128


def _spread(scales: Tensor, size: int, dim: int) -> Tensor:
    return scales.repeat_interleave(FP8_BLOCK, dim=dim).narrow(dim, 0, size)


def expert_matrix(
    weight: Tensor, scales: Tensor | None, zeros: Tensor | None, group_size: int | None, dtype: torch.dtype
) -> Tensor:
    """The values [N, K] of one expert's weights, in the format that their dtype tells."""
    if scales is None:
        return weight.to(dtype)
    if weight.dtype == torch.int32:
        return dequantize_int4(weight, scales, zeros, group_size=group_size, out_dtype=dtype)
    if weight.dtype == torch.float8_e4m3fn:
        return weight.to(dtype) * _spread(_spread(scales, weight.shape[0], 0), weight.shape[1], 1)
    return dequantize_fp4(weight, scales, out_dtype=dtype)


def expert_inputs(x: Tensor, x_scales: Tensor | None) -> Tensor:
    """A quantised x is rounded to bf16, which changes no FP4 value."""
    if x_scales is None:
        return x
    if x.dtype == torch.float8_e4m3fn:
        return (x.float() * _spread(x_scales, x.shape[-1], -1)).bfloat16()
    return dequantize_fp4(x, x_scales, out_dtype=torch.bfloat16)


def moe_gemv(
    weight: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weight_scales: Tensor | None = None,
    zeros: Tensor | None = None,
    alpha: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_scales: Tensor | None = None,
    input_scales: Tensor | None = None,
    first_expert: int = 0,
    gated: bool = False,
    routing_weights: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_experts: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """alpha[e] * input_scales[e] * (w[e] @ x) for each token and each expert e that it chose."""
    x = expert_inputs(x, x_scales)
    out_dtype = out_dtype or x.dtype
    dtype = torch.promote_types(x.dtype, torch.float32)
    experts, n = weight.shape[:2]
    local_ids = expert_ids.long() - first_expert
    is_here = (local_ids >= 0) & (local_ids < experts)
    rows = (x if x.dim() == 3 else x[:, None]).expand(*expert_ids.shape, -1)

    out = x.new_zeros((*expert_ids.shape, n), dtype=dtype)
    for expert in local_ids[is_here].unique().tolist():
        scales, zero_points = (None if part is None else part[expert] for part in (weight_scales, zeros))
        matrix = expert_matrix(weight[expert], scales, zero_points, group_size, dtype)
        products = gemv(matrix, rows[local_ids == expert].to(dtype), batch_invariant=batch_invariant)
        if alpha is not None:
            products *= alpha.expand(experts, n)[expert]
        if input_scales is not None:
            products *= input_scales[expert]
        out[local_ids == expert] = products

    out = (silu_and_mul(out) if gated and n > 0 else out).to(out_dtype)
    if routing_weights is None:
        return out
    pairs = torch.arange(expert_ids.numel(), device=x.device).view(expert_ids.shape)
    return moe_combine(out.flatten(0, 1), routing_weights, pairs.where(is_here, -1), residual)
