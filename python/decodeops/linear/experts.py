"""The feed-forward layer of a mixture of experts."""

from typing import NamedTuple

from torch import Tensor

from decodeops.ops.experts import moe_gemv


class ExpertWeights(NamedTuple):
    """A matrix for each expert, in any of `moe_gemv`'s formats."""

    weight: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    alpha: Tensor | None = None
    group_size: int | None = None


def expert_layer(
    x: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    routing_weights: Tensor,
    expert_ids: Tensor,
    *,
    first_expert: int = 0,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`residual` plus the weighted sum, over each token's experts, of down(silu(gate(x)) * up(x)).

    It takes three launches, or usually two for one token, and can be captured in a CUDA graph.

    Args:
        x: fp16 or bf16 [T, hidden].
        gate_up: [E, 2 * intermediate, hidden]: all of an expert's gate rows, and then its up rows.
        down: [E, hidden, intermediate].
        routing_weights: [T, top_k], of any float dtype.
        expert_ids: [T, top_k].
        first_expert: The id of the first expert here. Choices of any other, -1 too, add nothing.
        residual: [T, hidden], in x's dtype.
        batch_invariant: Gives a token the same bits whatever the other tokens, and however many they are.

    Returns:
        [T, hidden] in x's dtype.
    """
    if (found := list(down.weight.shape[:2])) != (expected := [len(gate_up.weight), x.shape[-1]]):
        raise ValueError(f"expert_layer: down must begin with [E, hidden] = {expected}, got {found}")
    activations = moe_gemv(
        gate_up.weight,
        x,
        expert_ids,
        gate_up.scales,
        gate_up.zeros,
        gate_up.alpha,
        group_size=gate_up.group_size,
        first_expert=first_expert,
        gated=True,
        batch_invariant=batch_invariant,
    )
    return moe_gemv(
        down.weight,
        activations,
        expert_ids,
        down.scales,
        down.zeros,
        down.alpha,
        group_size=down.group_size,
        first_expert=first_expert,
        routing_weights=routing_weights,
        residual=residual,
        constant_experts=True,  # The first product has waited for whatever wrote them
        batch_invariant=batch_invariant,
    )
