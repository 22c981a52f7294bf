"""Activations, with and without a gate."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai"]


def _times_sigmoid(x: Tensor, logit: Tensor) -> Tensor:
    return x / (1 + (-logit).exp())


# The GELUs' forms of (1 + erf) / 2 and (1 + tanh) / 2 do not cancel for a negative x.
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": lambda x: x * (torch.erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: _times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "relu2": lambda x: x.relu().square(),
    "swiglu_oai": lambda x: _times_sigmoid(x, 1.702 * x),
}


def apply_gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return ACTIVATIONS[activation](gate) * (up + 1 if activation == "swiglu_oai" else up)


def gate_halves(x: Tensor, activation: Activation) -> Tensor:
    """The first half of each row gates the second. The result is rounded once."""
    gate, up = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous().chunk(2, dim=-1)
    return apply_gate(gate, up, activation).to(x.dtype)


def silu_and_mul(x: Tensor) -> Tensor:
    """gate * sigmoid(gate) * up, rounded once."""
    return gate_halves(x, "silu")


def gelu_and_mul(x: Tensor, *, tanh: bool = False) -> Tensor:
    """gate * cdf(gate) * up, rounded once, for the normal distribution or its tanh approximation."""
    return gate_halves(x, "gelu_tanh" if tanh else "gelu")
