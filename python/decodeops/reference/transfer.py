"""Moving cache entries between pools."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _paged_bytes(pool: Tensor) -> Tensor:
    return (pool if pool.dim() == 4 else pool[:, None]).view(torch.uint8)


def _has(pool: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots < pool.shape[0] * pool.shape[1])


def _places(pool: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    slots = slots.to(pool.device)
    return slots // pool.shape[1], slots % pool.shape[1]


def transfer_kv(
    dst: Sequence[Tensor],
    src: Sequence[Tensor],
    dst_slots: Tensor,
    src_slots: Tensor,
    *,
    copy_engine: bool = False,
    max_blocks: int | None = None,
) -> None:
    """Copies slot `src_slots[j]` of each `src[i]` to slot `dst_slots[j]` of `dst[i]`, if both exist."""
    for target, source in zip(dst, src, strict=True):
        if target.numel() == 0 or source.numel() == 0:
            continue
        target, source = _paged_bytes(target), _paged_bytes(source)
        exists = _has(target, dst_slots) & _has(source, src_slots)
        entries = source[_places(source, src_slots[exists])]
        target[_places(target, dst_slots[exists])] = entries.to(target.device)
