"""The feed-forward layer of a mixture of experts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decodeops.formats import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight, fuse
from decodeops.formats.checkpoints import Packed
from decodeops.linear._buffers import PackedBuffers
from decodeops.ops.experts import moe_gemv
from decodeops.reference.activation import Activation
from decodeops.reference.codes import SCALE_BLOCK, Quantization
from decodeops.reference.fusions import GateLayout


class ExpertWeights(NamedTuple):
    """A matrix for each expert, in any of `moe_gemv`'s formats."""

    weight: Tensor
    weight_scales: Tensor | None = None
    zeros: Tensor | None = None
    alpha: Tensor | None = None
    group_size: int | None = None
    bias: Tensor | None = None

    @classmethod
    def from_packed(cls, packed: Packed, experts: int, bias: Tensor | None = None) -> "ExpertWeights":
        """Views a quantised matrix of E * N rows, one expert's after another's, as [E, N, ...].

        `bias` is [E, N] already.
        """
        if experts < 1 or packed.weight.dim() != 2 or len(packed.weight) % experts:
            shape = list(packed.weight.shape)
            raise ValueError(f"from_packed: the weight must be a matrix of {experts} * N rows, got {shape}")

        def by_expert(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (experts, -1))

        if isinstance(packed, Fp8Weight):
            if not packed.has_blocks:
                return cls(by_expert(packed.weight), alpha=by_expert(packed.weight_scales), bias=bias)
            if experts > 1 and len(packed.weight) // experts % SCALE_BLOCK:
                raise ValueError(
                    f"from_packed: under scales for blocks, N must be a multiple of {SCALE_BLOCK}"
                )
            return cls(by_expert(packed.weight), by_expert(packed.weight_scales), bias=bias)
        if isinstance(packed, Nvfp4Weight):
            alpha = by_expert(packed.alpha.expand(len(packed.weight)))
            return cls(by_expert(packed.weight), by_expert(packed.weight_scales), alpha=alpha, bias=bias)
        if isinstance(packed, Mxfp4Weight):
            return cls(by_expert(packed.weight), by_expert(packed.weight_scales), bias=bias)
        if packed.x_perm is not None:
            raise ValueError("from_packed: experts cannot be in activation order, got an x_perm")
        zeros = None if packed.zeros is None else by_expert(packed.zeros)
        return cls(by_expert(packed.weight), by_expert(packed.scales), zeros, None, packed.group_size, bias)


def stack_experts(matrices: Mapping[str, Packed | Tensor], experts: int) -> ExpertWeights:
    """Stacks named matrices, such as each expert's gate and up, with exactly the values that they had.

    Raises:
        ValueError: `moe_gemv` cannot take them as one stack. The message names the matrix.
    """
    parts: list[Any] = list(matrices.values())
    first = next(iter(matrices))
    for name, part in matrices.items():
        if _format_of(part) != _format_of(parts[0]):
            raise ValueError(
                f"{name} in {_format_of(part)} is not supported: "
                f"it must be in {_format_of(parts[0])}, as {first} is"
            )
        if isinstance(part, Int4Weight) and part.x_perm is not None:
            raise ValueError(f"{name} is in activation order, which experts cannot be")
    if isinstance(parts[0], Tensor):
        return ExpertWeights(torch.cat(parts).unflatten(0, (experts, -1)))
    if not (isinstance(parts[0], Fp8Weight) and parts[0].has_blocks):
        return ExpertWeights.from_packed(fuse(parts), experts)
    count = len(parts) // experts  # Each expert's last block of rows may be short
    try:
        fused = [fuse(parts[start : start + count]) for start in range(0, len(parts), count)]
    except ValueError:
        raise ValueError(f"{first} is not supported: its rows must make whole blocks of FP8 scales") from None
    return ExpertWeights(torch.stack([each[0] for each in fused]), torch.stack([each[1] for each in fused]))


def _format_of(weight: Packed | Tensor) -> str:
    if isinstance(weight, Fp8Weight):
        return f"FP8 with scales for {'blocks' if weight.has_blocks else 'rows'}"
    if isinstance(weight, Int4Weight):
        return f"INT4 with groups of {weight.group_size}"
    return {Nvfp4Weight: "NVFP4", Mxfp4Weight: "MXFP4"}.get(type(weight), "16 bits")


class ExpertStack(PackedBuffers):
    """Holds `ExpertWeights` as buffers, and the static scale of their input if there is one."""

    weight: Tensor
    weight_scales: Tensor | None
    zeros: Tensor | None
    alpha: Tensor | None
    bias: Tensor | None
    x_scale: Tensor | None

    def __init__(self, stacked: ExpertWeights) -> None:
        super().__init__()
        self.group_size = stacked.group_size
        for name in ("weight", "weight_scales", "zeros", "alpha", "bias"):
            self.register_buffer(name, getattr(stacked, name))
        self.register_buffer("x_scale", None)
        self._in_fp8 = [name for name, each in self.named_buffers() if each.dtype == torch.float8_e4m3fn]

    def _buffers_in_fp8(self) -> list[str]:
        return self._in_fp8

    def weights(self) -> ExpertWeights:
        return ExpertWeights(
            self.weight, self.weight_scales, self.zeros, self.alpha, self.group_size, self.bias
        )

    def matrix(self, expert: int) -> Packed:
        """A view of one expert of a quantised stack."""
        own: list[Any] = [None if each is None else each[expert] for each in self.weights()[:4]]
        weight, scales, zeros, alpha = own
        if self.group_size is not None:
            return Int4Weight(weight, scales, zeros, self.group_size)
        fields = tuple(each for each in (weight, scales, alpha) if each is not None)
        if self.weight.dtype == torch.float8_e4m3fn:
            return Fp8Weight(*fields)
        return Mxfp4Weight(*fields) if alpha is None else Nvfp4Weight(*fields)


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
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gated: bool = True,
    activation: Activation = "silu",
    gate_limit: float | None = None,
    gate_layout: GateLayout | None = None,
    quantize_x: Quantization | None = None,
    x_scales: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """`residual` plus the weighted sum, over each token's experts, of down(activation(gate(x)) * up(x)).

    It can be captured in a CUDA graph.

    Args:
        x: fp16 or bf16 [T, hidden].
        gate_up: [E, 2 * intermediate, hidden], or [E, intermediate, hidden] without a gate.
        down: [E, hidden, intermediate].
        routing_weights: [T, top_k], of any float dtype.
        expert_ids: [T, top_k].
        first_expert: The id of the first expert here. Choices of any other, -1 too, add nothing.
        residual: [T, hidden], in x's dtype.
        batch_invariant: Gives a token the same bits whatever the other tokens, and however many they are.
        norm_weight: [hidden]. x is first replaced by `rmsnorm(x, norm_weight, norm_eps)`.
        norm_eps: Finite and not negative.
        gated: Without a gate, an expert is down(activation(up(x))).
        activation: As in `moe_gemv`.
        gate_limit: The most that a gate, or the magnitude of an up, can be.
        gate_layout: "stacked" by default: all of an expert's gate rows, and then its up rows.
        quantize_x: For FP8 experts, permits both products to round their inputs to FP8, as in `moe_gemv`.
        x_scales: With "tensor", the static scales of the two products' inputs, each of one element.

    Returns:
        [T, hidden] in x's dtype.
    """
    for name, experts in {"gate_up": gate_up, "down": down}.items():
        if not isinstance(experts, ExpertWeights):
            raise TypeError(f"expert_layer: {name} must be an ExpertWeights, got {type(experts).__name__}")
    if (found := list(down.weight.shape[:2])) != (expected := [len(gate_up.weight), x.shape[-1]]):
        raise ValueError(f"expert_layer: down must begin with [E, hidden] = {expected}, got {found}")
    if len(x_scales) != 2:
        raise ValueError(f"expert_layer: x_scales must have a scale for each product, got {len(x_scales)}")
    shared: dict[str, Any] = {
        "expert_ids": expert_ids,
        "first_expert": first_expert,
        "quantize_x": quantize_x,
        "batch_invariant": batch_invariant,
    }
    activations = expert_product(
        gate_up,
        x,
        x_scales=x_scales[0],
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        gated=gated,
        activation=activation,
        gate_limit=gate_limit,
        gate_layout=gate_layout,
        **shared,
    )
    return expert_product(
        down,
        activations,
        x_scales=x_scales[1],
        routing_weights=routing_weights,
        residual=residual,
        constant_experts=True,  # The first product has waited for whatever wrote them
        **shared,
    )


def expert_product(experts: ExpertWeights, x: Tensor, expert_ids: Tensor, **options: Any) -> Tensor:
    weight, weight_scales, zeros, alpha, group_size, bias = experts
    return moe_gemv(
        weight, x, expert_ids, weight_scales, zeros, alpha, bias, group_size=group_size, **options
    )
