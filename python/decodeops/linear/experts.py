"""The feed-forward layer of a mixture of experts."""

from typing import NamedTuple

from torch import Tensor

from decodeops.formats import Int4Weight, Nvfp4Weight
from decodeops.ops.experts import moe_gemv


class ExpertWeights(NamedTuple):
    """A matrix for each expert, in any of `moe_gemv`'s formats."""

    weight: Tensor
    weight_scales: Tensor | None = None
    zeros: Tensor | None = None
    alpha: Tensor | None = None
    group_size: int | None = None

    @classmethod
    def from_packed(cls, packed: Int4Weight | Nvfp4Weight, experts: int) -> "ExpertWeights":
        """Views a 4-bit matrix of E * N rows, one expert's after another's, as [E, N, ...]."""
        if experts < 1 or packed.weight.dim() != 2 or len(packed.weight) % experts:
            shape = list(packed.weight.shape)
            raise ValueError(f"from_packed: the weight must be a matrix of {experts} * N rows, got {shape}")

        def by_expert(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (experts, -1))

        if isinstance(packed, Nvfp4Weight):
            alpha = by_expert(packed.alpha.expand(len(packed.weight)))
            return cls(by_expert(packed.weight), by_expert(packed.weight_scales), alpha=alpha)
        if packed.x_perm is not None:
            raise ValueError("from_packed: experts cannot be in activation order, got an x_perm")
        zeros = None if packed.zeros is None else by_expert(packed.zeros)
        return cls(by_expert(packed.weight), by_expert(packed.scales), zeros, group_size=packed.group_size)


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

    It can be captured in a CUDA graph.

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
    for name, experts in {"gate_up": gate_up, "down": down}.items():
        if not isinstance(experts, ExpertWeights):
            raise TypeError(f"expert_layer: {name} must be an ExpertWeights, got {type(experts).__name__}")
    if (found := list(down.weight.shape[:2])) != (expected := [len(gate_up.weight), x.shape[-1]]):
        raise ValueError(f"expert_layer: down must begin with [E, hidden] = {expected}, got {found}")
    activations = moe_gemv(
        gate_up.weight,
        x,
        expert_ids,
        gate_up.weight_scales,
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
        down.weight_scales,
        down.zeros,
        down.alpha,
        group_size=down.group_size,
        first_expert=first_expert,
        routing_weights=routing_weights,
        residual=residual,
        constant_experts=True,  # The first product has waited for whatever wrote them
        batch_invariant=batch_invariant,
    )
