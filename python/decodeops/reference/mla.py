"""Multi-head latent attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.reference.attention import gqa_paged_decode
from decodeops.reference.indexer import unpack_latents

LATENT_SIZES = (256, 512)
ROPE_SIZE = 64


def split_latent(joined: Tensor) -> tuple[Tensor, Tensor]:
    """The latent and rotary parts of queries or keys, as views."""
    return joined[..., :-ROPE_SIZE], joined[..., -ROPE_SIZE:]


def mla_paged_decode(
    q: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float,
    *,
    kv_scale: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Attention with one KV head, whose keys are both parts side by side and whose values are the latents."""
    queries = torch.cat([q, q_rope], dim=2)
    keys = torch.cat([latent_cache, rope_cache], dim=2).unsqueeze(2)
    out, lse = gqa_paged_decode(
        queries, keys, keys, kv_indptr, kv_indices, sm_scale, k_scale=kv_scale, v_scale=kv_scale, **options
    )
    return out[..., : q.shape[2]].contiguous(), lse


def listed_keys(cache: Tensor, slots: Tensor, counts: Tensor | None) -> dict[str, Tensor]:
    """The keys in `slots` as arguments of `mla_paged_decode`, with a page for each."""
    (page_count, page_size), width, slots = cache.shape[:2], slots.shape[1], slots.long()
    counts = slots.new_full((len(slots),), width) if counts is None else counts.long()
    is_key = (slots >= 0) & (torch.arange(width, device=slots.device) < counts[:, None])
    listed, lengths = slots[is_key], is_key.sum(dim=1)
    exists = listed < page_count * page_size
    kept, pages = listed[exists].unique(return_inverse=True)
    latents, ropes = split_latent(unpack_latents(cache[kept // page_size, kept % page_size])[:, None])
    return {
        "latent_cache": latents,
        "rope_cache": ropes,
        "kv_indptr": F.pad(lengths.cumsum(dim=0), (1, 0)),
        "kv_indices": torch.full_like(listed, -1).masked_scatter(exists, pages),
        "seq_lens": lengths.where((counts >= 0) & (counts <= width), -1),
    }


def sparse_mla_decode(
    q: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    slots: Tensor,
    sm_scale: float,
    *,
    counts: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Latent attention over the listed keys, with packed rows taken to bf16."""
    return mla_paged_decode(q, q_rope, sm_scale=sm_scale, **listed_keys(cache, slots, counts), **options)
