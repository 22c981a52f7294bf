"""Products with the weights of routed experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register
from decodeops.ops.gemv import Fusions
from decodeops.reference.codes import Quantization
from decodeops.reference.gemv import result_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
    **fusions: Unpack[Fusions],
) -> Tensor:
    """Multiplies each token by each expert that it chose.

    Only the experts in use are read. The weight's dtype tells its format.

    Args:
        weight: fp16, bf16 or float8_e4m3fn [E, N, K]; INT4 as int32 [E, N, K/8]; or FP4 as uint8 or
            float4_e2m1fn_x2 [E, N, K/2]. A row is a whole number of 16 bytes.
        x: fp16 or bf16, [T, K] for all of a token's experts or [T, top_k, K]. 16-bit weights need their own
            dtype, and FP8 weights also take FP8, and FP4 weights NVFP4.
        expert_ids: [T, top_k], as a router gives them.
        weight_scales: For FP8, [E, ceil(N/128), ceil(K/128)] in fp32, bf16 or float8_e8m0fnu, or None. For
            INT4, [E, N, groups] of any float dtype. For NVFP4, float8_e4m3fn [E, N, K/16], not swizzled.
            For MXFP4, uint8 or float8_e8m0fnu [E, N, K/32].
        zeros: INT4's zero points: int8, shaped as `weight_scales`.
        alpha: fp32, broadcast to [E, N]: a scale for each expert or row of weights.
        bias: [E, N], of any float dtype.
        group_size: As in `gemv_int4`.
        x_scales: For an FP8 x, as in `scaled_gemv`. For an FP4 x, float8_e4m3fn [..., K/16].
        input_scales: fp32 [E]. An expert's input is x times its scale.
        quantize_x: As in `scaled_gemv`, for FP8 weights.
        first_expert: The id of `weight[0]`. Ids of experts that are not here, -1 too, give rows of zeros.
        routing_weights: [T, top_k], of any float dtype. A token's results are added up under these weights,
            leaving out the experts that are not here.
        out_dtype: x's dtype by default, or bf16 for a quantised x.
        constant_experts: A promise that no kernel still running writes `weight`, `weight_scales`, `zeros` or
            `expert_ids`, which lets them be read before the previous kernel ends.
        batch_invariant: Gives a token the same bits whatever the other tokens, and however many they are.
        fusions: See `Fusions`. Gates are stacked by default, and `residual` needs `routing_weights`.

    Returns:
        [T, top_k, N], or [T, N] with `routing_weights`.
    """
    return torch.ops.decodeops.moe_gemv.default(
        weight,
        x,
        expert_ids,
        weight_scales,
        zeros,
        alpha,
        bias,
        group_size=group_size,
        x_scales=x_scales,
        input_scales=input_scales,
        quantize_x=quantize_x,
        first_expert=first_expert,
        routing_weights=routing_weights,
        out_dtype=out_dtype,
        constant_experts=constant_experts,
        batch_invariant=batch_invariant,
        **fusions,
    )


def _moe_gemv_fake(
    weight: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    *args: object,
    gated: bool = False,
    routing_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor:
    rows = expert_ids.shape if routing_weights is None else expert_ids.shape[:1]
    return x.new_empty((*rows, weight.shape[1] // (2 if gated else 1)), dtype=result_dtype(x, out_dtype))


register("moe_gemv", _moe_gemv_fake, reference.moe_gemv)
