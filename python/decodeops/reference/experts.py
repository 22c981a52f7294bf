"""Products with the weights of routed experts."""

from typing import Any

import torch
from torch import Tensor

from decodeops.reference.codes import Quantization
from decodeops.reference.fusions import Fused, GateLayout
from decodeops.reference.gemv import product, result_dtype, scaled_x
from decodeops.reference.moe import moe_combine
from decodeops.reference.quantize import dequantize_fp4, dequantize_int4
from decodeops.reference.scaled import scaled_weight


def expert_matrix(
    weight: Tensor, scales: Tensor | None, zeros: Tensor | None, group_size: int | None, dtype: torch.dtype
) -> Tensor:
    """The values [N, K] of one expert's weights, in the format that their dtype tells."""
    if scales is None:
        return weight.to(dtype).contiguous()
    if weight.dtype == torch.int32:
        return dequantize_int4(weight, scales, zeros, group_size=group_size, out_dtype=dtype)
    if weight.dtype == torch.float8_e4m3fn:
        return scaled_weight(weight, scales, dtype)
    return dequantize_fp4(weight, scales, out_dtype=dtype)


def expert_inputs(x: Tensor, x_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values that x stands for, in the format that its dtype tells."""
    if x_scales is not None and x.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        return dequantize_fp4(x, x_scales, out_dtype=dtype)
    return scaled_x(x, x_scales, dtype)


def fused_for_experts(gate_layout: GateLayout | None = None, **fusions: Any) -> Fused:
    return Fused(gate_layout=gate_layout or "stacked", **fusions)


def moe_gemv(
    weight: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weight_scales: Tensor | None = None,
    zeros: Tensor | None = None,
    alpha: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_scales: Tensor | None = None,
    input_scales: Tensor | None = None,
    quantize_x: Quantization | None = None,
    first_expert: int = 0,
    routing_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_experts: bool = False,
    batch_invariant: bool = False,
    **fusions: Any,
) -> Tensor:
    """alpha[e] * input_scales[e] * (w[e] @ x) + bias[e] for each token and each expert e that it chose.

    `quantize_x` is a permission, of which no use is made here.
    """
    fused = fused_for_experts(**fusions)
    out_dtype = result_dtype(x, out_dtype)
    dtype = torch.float64 if torch.float64 in (x.dtype, out_dtype) else torch.float32
    x = expert_inputs(fused.normalized(x), x_scales, dtype)
    experts, n = weight.shape[:2]
    local_ids = expert_ids.long() - first_expert
    is_here = (local_ids >= 0) & (local_ids < experts)
    rows = (x if x.dim() == 3 else x[:, None]).expand(*expert_ids.shape, -1)

    sums = x.new_zeros((*expert_ids.shape, n))
    for expert in local_ids[is_here].unique().tolist():
        scales, zero_points = (None if part is None else part[expert] for part in (weight_scales, zeros))
        matrix = expert_matrix(weight[expert], scales, zero_points, group_size, dtype)
        products = product(rows[local_ids == expert], matrix, batch_invariant)
        if alpha is not None:
            products *= alpha.expand(experts, n)[expert]
        if input_scales is not None:
            products *= input_scales[expert]
        if bias is not None:
            products += bias[expert]
        sums[local_ids == expert] = products

    out = fused.activated(sums).to(out_dtype)  # Every activation leaves an absent expert's zeros
    if routing_weights is None:
        return out
    pairs = torch.arange(expert_ids.numel(), device=x.device).view(expert_ids.shape)
    return moe_combine(out.flatten(0, 1), routing_weights, pairs.where(is_here, -1), fused.residual)
