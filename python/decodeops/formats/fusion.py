"""Stacks matrices that read the same inputs, such as q, k and v, so that one GEMV serves them all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from decodeops.formats.fp8 import Fp8Weight
from decodeops.formats.int4 import Int4Weight
from decodeops.formats.mxfp4 import Mxfp4Weight
from decodeops.formats.nvfp4 import Nvfp4Weight
from decodeops.reference.codes import SCALE_BLOCK

_Weight = TypeVar("_Weight", bound=tuple[Any, ...])


def fuse(parts: Sequence[_Weight], *, gated: bool = False) -> _Weight:
    """One weight whose rows are those of all the parts, each with exactly the values that it had.

    With `gated` the parts are a gate and an up matrix, whose rows alternate, as a product's `gated` needs.
    """
    if len(set(map(type, parts))) != 1 or type(parts[0]) not in _FUSERS:
        formats = " or all ".join(each.__name__ for each in _FUSERS)
        raise ValueError(f"fuse: parts must be all {formats}, got {[type(part).__name__ for part in parts]}")
    shapes = [list(part[0].shape) for part in parts]
    if len({(*shape[:-2], shape[-1]) for shape in shapes}) > 1:
        raise ValueError(f"fuse: parts must be of shapes that differ only in N, got {shapes}")
    if gated and (len(parts) != 2 or shapes[0] != shapes[1]):
        raise ValueError(
            f"fuse: with gated, parts must be a gate and an up matrix of one shape, got {shapes}"
        )
    if isinstance(parts[0], Fp8Weight) and parts[0].has_blocks and gated:
        raise ValueError('fuse: rows under scales for blocks cannot alternate: use gate_layout="stacked"')
    return _FUSERS[type(parts[0])](parts, partial(join_rows, gated=gated))


def split_rows(packed: Any, rows: Sequence[int]) -> list[Any]:
    """Undoes `fuse`, into views of so many rows each."""

    def split(name: str, field: Any) -> Sequence[Any]:
        if not isinstance(field, Tensor) or name == "x_perm":
            return [field] * len(rows)
        if len(field) == sum(rows):
            return field.split([*rows])
        return (
            field.split([-(-count // SCALE_BLOCK) for count in rows])
            if field.dim() == 2
            else [field] * len(rows)
        )

    return [type(packed)(*fields) for fields in zip(*map(split, packed._fields, packed), strict=True)]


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


def _fuse_mxfp4(parts: list[Mxfp4Weight], join: Callable[..., Tensor]) -> Mxfp4Weight:
    return Mxfp4Weight(*(join(field, dim=-2) for field in zip(*parts, strict=True)))


def _fuse_fp8(parts: list[Fp8Weight], join: Callable[..., Tensor]) -> Fp8Weight:
    if len({part.has_blocks for part in parts}) > 1:
        raise ValueError("fuse: FP8 parts must all have scales for rows, or all for blocks")
    if parts[0].has_blocks and any(len(part.weight) % SCALE_BLOCK for part in parts[:-1]):
        raise ValueError(f"fuse: parts with scales for blocks must have a multiple of {SCALE_BLOCK} rows")
    return Fp8Weight(*map(join, zip(*parts, strict=True)))


_FUSERS: dict[type, Callable[..., Any]] = {
    Int4Weight: _fuse_int4,
    Nvfp4Weight: _fuse_nvfp4,
    Mxfp4Weight: _fuse_mxfp4,
    Fp8Weight: _fuse_fp8,
}
