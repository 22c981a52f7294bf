"""Root-mean-square normalisation."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, add_one: bool = False) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight` for each row, computed in fp32 and rounded once.

    Args:
        x: Float [..., H].
        weight: [H], of any float dtype.
        eps: Finite and not negative.
        add_one: Multiply by `1 + weight`, as Gemma does.
    """
    return torch.ops.decodeops.rmsnorm.default(x, weight, eps, add_one=add_one)


def _rmsnorm_fake(x: Tensor, *args: object, **options: object) -> Tensor:
    return x.new_empty(x.shape)


register("rmsnorm", _rmsnorm_fake, reference.rmsnorm)


def fused_add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, add_one: bool = False
) -> None:
    """`residual += x`, then `x[:] = rmsnorm(residual, weight, eps)`: the same bits, in one kernel."""
    torch.ops.decodeops.fused_add_rmsnorm.default(x, residual, weight, eps, add_one=add_one)


register("fused_add_rmsnorm", returns_nothing, reference.fused_add_rmsnorm)
