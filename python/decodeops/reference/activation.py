"""Gated activations."""

import math

import torch
from torch import Tensor


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return x.to(torch.promote_types(x.dtype, torch.float32)).contiguous().chunk(2, dim=-1)


def silu_and_mul(x: Tensor) -> Tensor:
    """gate * sigmoid(gate) * up, rounded once."""
    gate, up = _halves(x)
    return (gate / (1 + (-gate).exp()) * up).to(x.dtype)


def gelu_and_mul(x: Tensor, *, tanh: bool = False) -> Tensor:
    """gate * cdf(gate) * up, rounded once, for the normal distribution or its tanh approximation."""
    gate, up = _halves(x)
    # These forms of (1 + tanh) / 2 and (1 + erf) / 2 do not cancel for a negative gate.
    if tanh:
        cdf = 1 / (1 + (-2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).exp())
    else:
        cdf = torch.erfc(-gate / math.sqrt(2)) / 2
    return (gate * cdf * up).to(x.dtype)
