"""Error bounds of moe_gemv. As in the dense products, only fp32 sums and the FP8 tensor cores add error.

Before a token's results are added up, each may be rounded to the result's dtype.
"""

import torch

from decodeops.reference.experts import expert_inputs, expert_matrix, fused_for_experts
from decodeops.reference.gemv import result_dtype
from oracles.expected import Expected, one_of, ulp
from oracles.fusions import activated, possible_inputs, take_fusions
from oracles.gemv import FP32_ERROR, possible_roundings
from oracles.scaled import FP8_CORE_ERROR, has_wgmma
from support.tensors import E4M3, F64


def _sums(weight, x, doubt, local_ids, x_scales=None, weight_scales=None, zeros=None, bias=None, **args):
    """Of the pairs, before any activation, and their slack."""
    experts, n = weight.shape[:2]
    factors = torch.ones((experts, n), dtype=F64, device=x.device) * args.get("alpha", 1)
    if "input_scales" in args:
        factors *= args["input_scales"][:, None]
    values = expert_inputs(x, x_scales, F64)
    errors = (FP32_ERROR + FP8_CORE_ERROR * (x.dtype == E4M3 and has_wgmma())) * values.abs()
    values, errors = (
        (each if x.dim() == 3 else each[:, None]).expand(*local_ids.shape, -1)
        for each in (values, errors if doubt is None else errors + doubt)
    )
    sums, slack = values.new_zeros((2, *local_ids.shape, n))
    for expert in set(local_ids.flatten().tolist()) & set(range(experts)):
        parts = (None if part is None else part[expert] for part in (weight_scales, zeros))
        matrix = expert_matrix(weight[expert], *parts, args.get("group_size"), F64)
        matrix = matrix.to(args["weight_dtype"]).double() * factors[expert, :, None]
        chosen = local_ids == expert
        sums[chosen], slack[chosen] = values[chosen] @ matrix.T, errors[chosen] @ matrix.abs().T
        if bias is not None:
            sums[chosen] += bias[expert]
            slack[chosen] += FP32_ERROR * bias[expert].double().abs()
    return sums, slack


def moe_gemv(expert_ids, first_expert=0, routing_weights=None, **args):
    fused, local_ids = fused_for_experts(**take_fusions(args)), expert_ids.long() - first_expert
    dtype = result_dtype(args["x"], args.get("out_dtype"))

    def expected(changes, doubt):
        out, slack = activated(fused, *_sums(doubt=doubt, local_ids=local_ids, **args | changes))
        if routing_weights is not None:
            is_here = (local_ids >= 0) & (local_ids < len(args["weight"]))
            weights = routing_weights.double().where(is_here, 0)[..., None]
            slack = (weights.abs() * (slack + ulp(out, dtype) / 2 + FP32_ERROR * out.abs())).sum(dim=1)
            out = (weights * out).sum(dim=1)
            if fused.residual is not None:
                out, slack = out + fused.residual, slack + FP32_ERROR * fused.residual.abs()
        return Expected("out", out, dtype, slack)

    roundings = list(possible_roundings(rows=len(expert_ids), scales=args.get("weight_scales"), **args))
    inputs = possible_inputs(fused, **args)
    return (
        one_of(
            [
                expected(changes | {"weight_dtype": each}, doubt)
                for changes, doubt in inputs
                for each in roundings
            ]
        ),
    )


ORACLES = {"moe_gemv": moe_gemv}
