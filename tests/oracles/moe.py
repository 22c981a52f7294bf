"""Ids, places and copies are exact. With a bias, rounding can swap experts that all but tie."""

import torch

from decodeops import reference
from oracles.expected import Expected, roundoff
from oracles.quantize import exactly
from support.tensors import F32

FLUSHED = 2**-120  # Scores below fp32's normal range count as 0


def moe_route(logits, **options):
    """An exponential inherits the rounding of its argument, and a sum that of the terms that matter to it."""
    logits = logits.double()
    weights, ids = reference.moe_route(logits, **options)
    exponents = (-logits).clamp(min=0) if options.get("sigmoid") else logits.amax(1, keepdim=True) - logits
    chosen = exponents.gather(1, ids[:, : options["top_k"]].long()).nan_to_num(posinf=0)
    relative = roundoff(F32) * (16 + 3 * (chosen + chosen.amin(dim=1, keepdim=True)))
    relative = torch.nn.functional.pad(relative, (0, options.get("shared_experts", 0)))
    return Expected("weights", weights, F32, relative * weights + FLUSHED), Expected("ids", ids, torch.int32)


def moe_combine(y, routing_weights, rows=None, residual=None):
    def total(change):
        terms = [x if x is None else change(x.double()) for x in (y, routing_weights, residual)]
        return reference.moe_combine(*terms[:2], rows, terms[2])

    slack = routing_weights.shape[1] * roundoff(F32) * total(torch.abs)
    return (Expected("out", total(torch.positive), y.dtype, slack),)


ORACLES = {
    "moe_route": moe_route,
    "moe_align": exactly(reference.moe_align, "offsets", "pairs", "rows", "block_experts"),
    "moe_permute": exactly(reference.moe_permute, "out"),
    "moe_combine": moe_combine,
}
