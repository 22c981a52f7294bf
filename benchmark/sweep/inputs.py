"""Random tensors on torch's default device."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    if dtype.itemsize == 1:
        return normal(*shape).to(dtype)
    return torch.randn(shape, dtype=dtype)


def scales(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.rand(shape).add_(1).div_(32).to(dtype)


def integers(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, dtype=torch.int32)


def bits(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def shuffled(count: int) -> Tensor:
    return torch.randperm(count, dtype=torch.int32)


def filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.int32 if isinstance(value, int) else torch.float32)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)
