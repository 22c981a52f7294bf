"""Attention's bound, widened where a rotated element lies so near a tie that it may round either way."""

import torch

from decodeops.reference.rope import attend_with_new_key
from oracles import attention, rope
from oracles.attention import finite


def _rounded(expected):
    """The value in its dtype, and how far another right result may lie from that."""
    largest = torch.finfo(expected.dtype).max
    low, middle, high = (
        (expected.value + sign * expected.slack.clamp(min=0)).clamp(-largest, largest).to(expected.dtype)
        for sign in (-1, 0, 1)
    )
    return middle, finite(high.double() - low.double())


def rope_paged_decode(out, k_cache, v_cache, q, k, v, slots, cache_lens, sm_scale=None, **args):
    table = {name: args.pop(name, None) for name in ("kv_indptr", "kv_indices", "window")}
    scales = {name: args.get(name) for name in ("k_scale", "v_scale")}
    _, *caches = rope.rope_append_kv(q, k_cache, v_cache, k, v, slots, **args)

    # The new tokens also go to pages of their own, which follow those of the cache.
    pages, page_size, kv_heads, head_size = k_cache.shape
    own = torch.zeros(2, len(q), 1, kv_heads, head_size, device=q.device).to(k_cache.dtype)
    turned, keys, values = rope.rope_append_kv(q, *own, k, v, torch.arange(len(q), device=q.device), **args)
    (q, q_doubt), (keys, k_doubt) = _rounded(turned), _rounded(keys)
    pools = {
        name: torch.cat([cache, new.expand(-1, page_size, -1, -1)])
        for name, cache, new in [("k", k_cache, keys), ("v", v_cache, values.value)]
    }

    def attend(q, k, v, **options):
        parts = k[:pages], v[:pages], k[pages:, :1], v[pages:, :1]
        return attend_with_new_key(q, *parts, cache_lens=cache_lens, **table, **options)

    group = q.shape[1] // kv_heads
    sm_scale = head_size**-0.5 if sm_scale is None else sm_scale
    largest_k = torch.nn.functional.pad(finite(pools["k"].float()).abs().flatten(), (0, 1)).max()
    doubt = q_doubt * largest_k + finite(q.double()).abs() * k_doubt[:, 0].repeat_interleave(group, dim=1)
    k_scale = 1 if scales["k_scale"] is None else scales["k_scale"].abs().max()
    logit_slack = abs(sm_scale) * k_scale * doubt.sum(dim=2)
    attended, _ = attention.decode(attend, "k", "v", q, logit_slack, sm_scale=sm_scale, **pools, **scales)
    return attended, *caches


ORACLES = {"rope_paged_decode": rope_paged_decode}
