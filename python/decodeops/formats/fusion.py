"""Stacks matrices that read the same inputs, such as q, k and v, so that one GEMV serves them all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import overload

import torch
from torch import Tensor

from decodeops.formats.int4 import Int4Weight
from decodeops.formats.nvfp4 import Nvfp4Weight


@overload
def fuse(parts: Sequence[Int4Weight], *, gated: bool = False) -> Int4Weight: ...
@overload
def fuse(parts: Sequence[Nvfp4Weight], *, gated: bool = False) -> Nvfp4Weight: ...
def fuse(
    parts: Sequence[Int4Weight] | Sequence[Nvfp4Weight], *, gated: bool = False
) -> Int4Weight | Nvfp4Weight:
    """One weight whose rows are those of all the parts, each with exactly the values that it had.

    With `gated` the parts are a gate and an up matrix, whose rows alternate, as a product's `gated` needs.
    """
    int4 = [part for part in parts if isinstance(part, Int4Weight)]
    nvfp4 = [part for part in parts if isinstance(part, Nvfp4Weight)]
    if not parts or len(parts) not in (len(int4), len(nvfp4)):
        kinds = [type(part).__name__ for part in parts]
        raise ValueError(f"fuse: parts must be all Int4Weight or all Nvfp4Weight, got {kinds}")
    shapes = [list(part.weight.shape) for part in parts]
    if len({(*shape[:-2], shape[-1]) for shape in shapes}) > 1:
        raise ValueError(f"fuse: parts must be of shapes that differ only in N, got {shapes}")
    if gated and (len(parts) != 2 or shapes[0] != shapes[1]):
        raise ValueError(
            f"fuse: with gated, parts must be a gate and an up matrix of one shape, got {shapes}"
        )
    join = partial(join_rows, gated=gated)
    return _fuse_int4(int4, join) if int4 else _fuse_nvfp4(nvfp4, join)


def join_rows(parts: Sequence[Tensor], dim: int = 0, *, gated: bool) -> Tensor:
    """Joins any tensors that have an entry for each row, in the order that `fuse` gives the rows."""
    dim %= parts[0].dim()
    return torch.stack([*parts], dim + 1).flatten(dim, dim + 1) if gated else torch.cat([*parts], dim)


def _fuse_int4(parts: list[Int4Weight], join: Callable[..., Tensor]) -> Int4Weight:
    weights, scales, zeros, group_sizes, orders = zip(*parts, strict=True)
    if len(set(group_sizes)) > 1:
        raise ValueError(f"fuse: parts must be of one group_size, got {list(group_sizes)}")
    if len({None if order is None else tuple(order.tolist()) for order in orders}) > 1:
        raise ValueError("fuse: parts must be of one x_perm, got different activation orders")
    all_zeros = None
    if any(part is not None for part in zeros):
        pairs = zip(zeros, scales, strict=True)
        all_zeros = join([torch.zeros_like(s, dtype=torch.int8) if z is None else z for z, s in pairs])
    # Scales of different dtypes are promoted to one that holds them all.
    return Int4Weight(join(weights), join(scales), all_zeros, group_sizes[0], orders[0])


def _fuse_nvfp4(parts: list[Nvfp4Weight], join: Callable[..., Tensor]) -> Nvfp4Weight:
    # One global scale for all would mean rounding the block scales again, so each row keeps its own.
    return Nvfp4Weight(
        join([part.weight for part in parts], dim=-2),
        join([part.weight_scales for part in parts], dim=-2),
        join([part.alpha.expand(part.weight.shape[:-1]) for part in parts], dim=-1),
    )
