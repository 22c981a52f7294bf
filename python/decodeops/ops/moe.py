"""Routing tokens to experts, and back.

With T tokens that each choose k experts, there are P = T * k pairs, numbered token * k + choice.
"""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register
from decodeops.reference.moe import most_blocks


def moe_route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    sigmoid: bool = False,
    renormalize: bool = False,
    groups: int = 1,
    top_groups: int = 1,
    shared_experts: int = 0,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts, and their weights.

    Args:
        logits: Float [T, E], for up to 1024 experts.
        top_k: How many experts to choose, besides the shared ones. Together they are at most 32.
        bias: Float [E]. It is added to the scores to choose, and is no part of the weights.
        sigmoid: Scores are the sigmoid of the logits, not their softmax.
        renormalize: Divides the chosen scores by their sum.
        groups: A power of two up to 32. Neighbouring experts form this many groups of one size.
        top_groups: Only experts in this many groups can be chosen. A group counts for as much as its best
            expert, or with `bias` as the sum of its best two.
        shared_experts: Appends the experts E, E + 1 and so on to every token, with weight 1.
        scale: Multiplies the weights of the chosen experts.

    Returns:
        The weights, fp32, and the ids, int32, both [T, top_k + shared_experts] with the best expert first.
        A token's ids are valid and distinct whatever its logits hold.
    """
    return torch.ops.decodeops.moe_route.default(
        logits,
        top_k,
        bias,
        sigmoid=sigmoid,
        renormalize=renormalize,
        groups=groups,
        top_groups=top_groups,
        shared_experts=shared_experts,
        scale=scale,
    )


def _moe_route_fake(
    logits: Tensor, top_k: int, *args: object, shared_experts: int = 0, **options: object
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k + shared_experts
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


register("moe_route", _moe_route_fake, reference.moe_route)


def moe_align(
    expert_ids: Tensor, num_experts: int, *, first_expert: int = 0, block_size: int = 1
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sorts the pairs by expert, keeping the order of each expert's own.

    Args:
        expert_ids: [T, k]. A pair whose expert is not local is dropped, as one with the id -1 is.
        num_experts: How many experts are local, up to 1024. The results number them from 0.
        first_expert: The id of the first local expert.
        block_size: Each expert's rows are padded to a multiple of it.

    Returns:
        Four int32 tensors, with room for R rows: the most that any routing needs, and P without padding.

        - offsets [num_experts + 1]: expert e has the rows from offsets[e] up to offsets[e + 1].
        - pairs [R]: the pair in each row, or P for none.
        - rows [T, k]: the row of each pair, or -1 for a dropped one.
        - block_experts [R / block_size]: the expert of each block of rows, or -1 for none.
    """
    return torch.ops.decodeops.moe_align.default(
        expert_ids, num_experts, first_expert=first_expert, block_size=block_size
    )


def _moe_align_fake(
    expert_ids: Tensor, num_experts: int, *, first_expert: int = 0, block_size: int = 1
) -> tuple[Tensor, ...]:
    blocks = most_blocks(expert_ids.numel(), num_experts, block_size)
    shapes = (num_experts + 1,), (blocks * block_size,), expert_ids.shape, (blocks,)
    return tuple(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


register("moe_align", _moe_align_fake, reference.moe_align)


def moe_permute(x: Tensor, pairs: Tensor, top_k: int) -> Tensor:
    """Copies each token to the rows of its experts.

    Args:
        x: [T, H] of a float or FP8 dtype, int8 or uint8. So quantised tokens and their scales can be moved.
        pairs: [R], from `moe_align`.
        top_k: k. With 1, this gathers the rows that `pairs` names.

    Returns:
        [R, H]: `x[pairs // top_k]`, with zeros in the rows that hold no pair.
    """
    return torch.ops.decodeops.moe_permute.default(x, pairs, top_k)


def _moe_permute_fake(x: Tensor, pairs: Tensor, top_k: int) -> Tensor:
    return x.new_empty((pairs.shape[0], x.shape[1]))


register("moe_permute", _moe_permute_fake, reference.moe_permute)


def moe_combine(
    y: Tensor, routing_weights: Tensor, rows: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """Sums the experts' results for each token, by weight.

    Args:
        y: Float [R, H]. H is a multiple of 8.
        routing_weights: Float [T, k].
        rows: [T, k], from `moe_align`. A pair whose row is -1 adds nothing, whatever its weight.
            Without it, y is [P, H] in the order of the pairs.
        residual: [T, H] in y's dtype, which the sums start from.

    Returns:
        [T, H] in y's dtype, summed in fp32 in the order of the choices, and rounded once.
    """
    return torch.ops.decodeops.moe_combine.default(y, routing_weights, rows, residual)


def _moe_combine_fake(y: Tensor, routing_weights: Tensor, *args: object) -> Tensor:
    return y.new_empty((routing_weights.shape[0], y.shape[1]))


register("moe_combine", _moe_combine_fake, reference.moe_combine)
