"""Gated activations."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register


def silu_and_mul(x: Tensor) -> Tensor:
    """`silu(x[..., :H]) * x[..., H:]` for a float `x` [..., 2H], computed in fp32 and rounded once."""
    return torch.ops.decodeops.silu_and_mul.default(x)


def gelu_and_mul(x: Tensor, *, tanh: bool = False) -> Tensor:
    """`gelu(x[..., :H]) * x[..., H:]` for a float `x` [..., 2H]. `tanh` picks GELU's tanh approximation."""
    return torch.ops.decodeops.gelu_and_mul.default(x, tanh=tanh)


def _gate_fake(x: Tensor, **options: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


register("silu_and_mul", _gate_fake, reference.silu_and_mul)
register("gelu_and_mul", _gate_fake, reference.gelu_and_mul)
