"""A dense KV cache: where new tokens go in it, and attention over what it holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from decodeops.ops.attention import flash_decode


class Placement(NamedTuple):
    """Where the T tokens of a pass lie: `width` in each of the cache's `rows`. All blocks share one."""

    rows: slice
    width: int
    positions: Tensor  # [T]
    slots: Tensor  # [T]: row * max_length + position
    seq_lens: Tensor  # [rows], the new tokens included
    q_indptr: Tensor | None  # [rows + 1]. None for one token a row

    @classmethod
    def span(cls, rows: range, start: int, width: int, max_length: int, device: torch.device) -> "Placement":
        """The same positions, from `start` on, in each of the rows."""
        positions = torch.arange(start, start + width, device=device)
        slots = torch.arange(rows.start, rows.stop, device=device)[:, None] * max_length + positions
        return cls(
            slice(rows.start, rows.stop),
            width,
            positions.repeat(len(rows)),
            slots.flatten(),
            seq_lens=torch.full((len(rows),), start + width, device=device),
            q_indptr=torch.arange(len(rows) + 1, device=device) * width if width > 1 else None,
        )


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, at: Placement, window: int | None, batch_invariant: bool
) -> Tensor:
    """Causal attention of q [T, Hq, D], whose own keys and values are in the caches already."""
    k, v = k_cache[at.rows], v_cache[at.rows]
    return flash_decode(
        q,
        k,
        v,
        at.seq_lens,
        q_indptr=at.q_indptr,
        max_q_len=at.width,
        window=window,
        batch_invariant=batch_invariant,
    )[0]
