"""Rotary position embedding, alone, with the cache write, and with attention too."""

import math
from typing import Any

import torch
from torch import Tensor

from decodeops.reference.attention import append_kv, flash_decode, gqa_paged_decode, merge_state
from decodeops.reference.norm import rmsnorm


def _turned(
    heads: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    interleaved: bool,
    norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """A normalised and rotated copy, not yet rounded."""
    x = heads.to(torch.promote_types(heads.dtype, torch.float32), copy=True)
    if norm is not None:
        x = rmsnorm(x, norm, eps)

    max_positions, width = cos_sin.shape
    positions = positions.long()
    exists = (positions >= 0) & (positions < max_positions)
    angles = x.new_full((len(positions), width), math.nan)
    angles[exists] = cos_sin[positions[exists]].to(x.dtype)
    cos, sin = angles[:, None].chunk(2, dim=-1)

    rotary = x[..., :width]
    a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


def rope(
    q: Tensor, k: Tensor | None, cos_sin: Tensor, positions: Tensor, *, interleaved: bool = False
) -> None:
    """Turns pair i, elements (i, i + R/2) or if interleaved (2i, 2i + 1), by the position's angle i."""
    for heads in (q,) if k is None else (q, k):
        heads.copy_(_turned(heads, cos_sin, positions, interleaved))


def rope_append_kv(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    *,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """`rmsnorm` of each head, `rope` and `append_kv`, with no rounding between them."""
    keys = _turned(k, cos_sin, positions, interleaved, k_norm, norm_eps)
    append_kv(k_cache, v_cache, keys, v, slots, k_scale=k_scale, v_scale=v_scale)
    q.copy_(_turned(q, cos_sin, positions, interleaved, q_norm, norm_eps))


def attend_with_new_key(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    cache_lens: Tensor,
    window: int | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Attention over each request's cached keys and one more, whose k and v are [B, 1, Hkv, D]."""
    older = window and window - 1
    cached = gqa_paged_decode(
        q, k_cache, v_cache, kv_indptr, kv_indices, seq_lens=cache_lens, window=older, **options
    )
    return merge_state(*cached, *flash_decode(q, k, v, **options))


def rope_paged_decode(
    out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    cache_lens: Tensor,
    sm_scale: float | None = None,
    *,
    window: int | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    **rotation: Any,
) -> None:
    """A token sees its own key and value as the cache would hold them, even if its slot is skipped."""
    scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
    q, (new_k, new_v) = q.clone(), k_cache.new_empty(2, len(k), 1, *k.shape[1:])
    own_slots = torch.arange(len(k), device=k.device)
    rope_append_kv(q, new_k, new_v, k, v, cos_sin, positions, own_slots, **rotation, **scales)
    keys = k_cache, v_cache, new_k, new_v, kv_indptr, kv_indices, cache_lens
    out.copy_(attend_with_new_key(q.float(), *keys, window, sm_scale=sm_scale, **scales)[0])
    append_kv(k_cache, v_cache, new_k[:, 0], new_v[:, 0], slots)
