"""Multi-head latent attention."""

from typing import Any

import torch
from torch import Tensor

from decodeops.reference.attention import gqa_paged_decode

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
