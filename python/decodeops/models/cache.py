"""A dense KV cache: where new tokens go in it, and attention over what it holds."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from decodeops.ops.attention import flash_decode
from decodeops.reference.attention import MAX_QUERY_TOKENS

# cuDNN is left out, as it would build a plan for each new length.
_PREFILL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Placement(NamedTuple):
    """Where the T tokens of a pass lie: `width` in each of the cache's `rows`. All blocks share one."""

    rows: slice
    width: int
    positions: Tensor  # [T]
    slots: Tensor  # [T]: row * max_length + position
    seq_lens: Tensor  # [rows], the new tokens included
    q_indptr: Tensor | None  # [rows + 1]. None for one token a row
    visible: Tensor | None = None  # bool [width, length]. Only for a prefill, whose rows are of one length

    @classmethod
    def span(cls, rows: range, start: int, width: int, max_length: int, device: torch.device) -> "Placement":
        """The same positions, from `start` on, in each of the rows."""
        positions = torch.arange(start, start + width, device=device)
        slots = torch.arange(rows.start, rows.stop, device=device)[:, None] * max_length + positions
        is_prefill = width > MAX_QUERY_TOKENS
        return cls(
            slice(rows.start, rows.stop),
            width,
            positions.repeat(len(rows)),
            slots.flatten(),
            seq_lens=torch.full((len(rows),), start + width, device=device),
            q_indptr=torch.arange(len(rows) + 1, device=device) * width if width > 1 else None,
            visible=torch.arange(start + width, device=device) <= positions[:, None] if is_prefill else None,
        )


def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, at: Placement, batch_invariant: bool) -> Tensor:
    """Causal attention of q [T, Hq, D], whose own keys and values are in the caches already."""
    k, v = k_cache[at.rows], v_cache[at.rows]
    if at.visible is None:
        return flash_decode(
            q, k, v, at.seq_lens, q_indptr=at.q_indptr, max_q_len=at.width, batch_invariant=batch_invariant
        )[0]

    length, group = at.visible.shape[1], q.shape[1] // k.shape[2]
    k, v = (each[:, :length].transpose(1, 2).repeat_interleave(group, dim=1) for each in (k, v))
    with sdpa_kernel(_PREFILL_BACKENDS):
        out = F.scaled_dot_product_attention(q.unflatten(0, (-1, at.width)).transpose(1, 2), k, v, at.visible)
    return out.transpose(1, 2).flatten(0, 1)
