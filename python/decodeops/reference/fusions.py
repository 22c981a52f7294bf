"""What every product can do to x before it, and to its sums after it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from decodeops.reference.activation import ACTIVATIONS, Activation, apply_gate
from decodeops.reference.norm import rmsnorm

GateLayout = Literal["interleaved", "stacked"]


@dataclass(frozen=True)
class Fused:
    """A product's fusion keywords."""

    norm_weight: Tensor | None = None
    norm_eps: float = 1e-6
    gated: bool = False
    residual: Tensor | None = None
    activation: Activation | None = None
    gate_limit: float | None = None
    gate_layout: GateLayout | None = None

    def normalized(self, x: Tensor) -> Tensor:
        return x if self.norm_weight is None else rmsnorm(x, self.norm_weight, self.norm_eps)

    def gates_and_ups(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        if self.gate_layout == "stacked":
            half = sums.shape[-1] // 2
            return sums[..., :half], sums[..., half:]
        return sums[..., 0::2], sums[..., 1::2]

    def clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        limit = self.gate_limit
        return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))

    def activated(self, sums: Tensor) -> Tensor:
        if self.gated:
            return apply_gate(*self.clamped(*self.gates_and_ups(sums)), self.activation or "silu")
        return sums if self.activation is None else ACTIVATIONS[self.activation](sums)

    def finished(self, sums: Tensor, dtype: torch.dtype) -> Tensor:
        """Activates, adds the residual, and only then rounds."""
        out = self.activated(sums)
        return (out if self.residual is None else out + self.residual).to(dtype).contiguous()
