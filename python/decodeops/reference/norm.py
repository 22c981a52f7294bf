"""Root-mean-square normalisation."""

import torch
from torch import Tensor


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, add_one: bool = False) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, or * (1 + weight), rounded once."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    scale = (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return (wide * scale * (weight.to(wide.dtype) + int(add_one))).to(x.dtype)


def fused_add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, add_one: bool = False
) -> None:
    """The norm is that of the sum as `residual` holds it, after rounding."""
    residual.add_(x)
    x.copy_(rmsnorm(residual, weight, eps, add_one=add_one))
