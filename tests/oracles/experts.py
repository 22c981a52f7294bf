"""Error bounds of moe_gemv. As in the GEMVs, products are exact and only fp32 sums add error.

Before a token's results are added up, each may be rounded to the result's dtype.
"""

import torch
import torch.nn.functional as F

from decodeops.reference.experts import expert_inputs, expert_matrix
from oracles import activation
from oracles.expected import Expected, ulp
from oracles.gemv import FP32_ERROR, STEEPEST_SILU


def _products(weight, x, local_ids, weight_scales=None, zeros=None, group_size=None, **args):
    """The products of the pairs before any gate, and the sums of their terms' magnitudes."""
    experts, n = weight.shape[:2]
    factors = torch.ones((experts, n), dtype=torch.float64, device=x.device) * args.get("alpha", 1)
    if "input_scales" in args:
        factors *= args["input_scales"][:, None]
    rows = (x if x.dim() == 3 else x[:, None]).double().expand(*local_ids.shape, -1)
    out, terms = rows.new_zeros((2, *local_ids.shape, n))
    for expert in set(local_ids.flatten().tolist()) & set(range(experts)):
        parts = (None if part is None else part[expert] for part in (weight_scales, zeros))
        matrix = expert_matrix(weight[expert], *parts, group_size, torch.float64) * factors[expert, :, None]
        chosen = local_ids == expert
        out[chosen], terms[chosen] = rows[chosen] @ matrix.T, rows[chosen].abs() @ matrix.abs().T
    return out, terms


def moe_gemv(x, expert_ids, x_scales=None, first_expert=0, routing_weights=None, residual=None, **args):
    x, local_ids = expert_inputs(x, x_scales), expert_ids.long() - first_expert
    dtype = args.get("out_dtype") or x.dtype
    out, terms = _products(x=x, local_ids=local_ids, **args)
    slack = FP32_ERROR * terms
    if args.get("gated") and out.shape[-1] > 0:
        (gate, up), (gate_slack, up_slack) = out.chunk(2, dim=-1), slack.chunk(2, dim=-1)
        out = F.silu(gate) * up
        slack = STEEPEST_SILU * gate_slack * (up.abs() + up_slack) + F.silu(gate).abs() * up_slack
        slack += activation.CDF_ERROR * (gate * up).abs()
    if routing_weights is not None:
        is_here = (local_ids >= 0) & (local_ids < len(args["weight"]))
        weights = routing_weights.double().where(is_here, 0)[..., None]
        slack = (weights.abs() * (slack + ulp(out, dtype) / 2 + FP32_ERROR * out.abs())).sum(dim=1)
        out = (weights * out).sum(dim=1)
        if residual is not None:
            out, slack = out + residual, slack + FP32_ERROR * residual.abs()
    return (Expected("out", out, dtype, slack),)


ORACLES = {"moe_gemv": moe_gemv}
