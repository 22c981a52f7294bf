"""Decode attention, the merging of its partial results, and the cache write."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_HEAD_SIZE = 512
MAX_TREE_TOKENS = 128  # In a request with a tree mask
MAX_LENGTH = 2**30
MAX_LENGTH_TIMES_REQUESTS = 2**34


@dataclass(frozen=True)
class _Options:
    lse_base2: bool = False
    q_indptr: Tensor | None = None
    max_q_len: int = 1
    tree_mask: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    batch_invariant: bool = False  # Always holds here, as each token is computed on its own


class _Request(NamedTuple):
    pages: Tensor | None  # On the CPU. None if `kv_indptr` names no valid range
    length: int
    start: int = 0  # The slots before it are padding


def result_dtype(q: Tensor) -> torch.dtype:
    """FP8 queries give bf16."""
    return torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype


def flash_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_lens: Tensor | None = None,
    sm_scale: float | None = None,
    *,
    seq_starts: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """A dense cache is a paged one in which request b owns page b."""
    if k.dim() == 3:
        k, v = k.unsqueeze(2), v.unsqueeze(2)
    lengths = [k.shape[1]] * k.shape[0] if seq_lens is None else seq_lens.tolist()
    starts = [0] * len(lengths) if seq_starts is None else seq_starts.tolist()
    requests = list(map(_Request, torch.arange(len(lengths))[:, None], lengths, starts))
    return _decode(q, k, v, requests, sm_scale, _Options(**options))


def gqa_paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float | None = None,
    *,
    seq_lens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Each request's pages are a row of the block table, or a range of the flat `kv_indices`."""
    table = kv_indices.to("cpu", torch.int64)
    pages: list[Tensor | None] = (
        list(table)
        if kv_indptr is None
        else [table[a:b] if 0 <= a <= b <= len(table) else None for a, b in pairwise(kv_indptr.tolist())]
    )
    lengths = [0 if row is None else len(row) for row in pages] if seq_lens is None else seq_lens.tolist()
    requests = list(map(_Request, pages, lengths))
    return _decode(q, k_cache, v_cache, requests, sm_scale, _Options(**options))


def _decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    requests: list[_Request],
    sm_scale: float | None,
    options: _Options,
) -> tuple[Tensor, Tensor]:
    tokens, heads, head_size = q.shape
    page_count, page_size = k_cache.shape[:2]
    queries = q.to(torch.promote_types(result_dtype(q), torch.float32))
    sm_scale = head_size**-0.5 if sm_scale is None else sm_scale
    q_indptr = range(tokens + 1) if options.q_indptr is None else options.q_indptr.tolist()
    tree_mask = None if options.tree_mask is None else options.tree_mask.tolist()
    max_length = min(MAX_LENGTH, MAX_LENGTH_TIMES_REQUESTS // max(len(requests), 1))

    out = queries.new_zeros(q.shape)
    lse = queries.new_full((tokens, heads), -math.inf)
    for (pages, length, start), (first, end) in zip(requests, pairwise(q_indptr), strict=True):
        owned = range(tokens)[max(first, 0) : max(end, 0)]
        count = end - first
        # A token stays NaN unless all that leads to its keys is valid.
        out[owned.start : owned.stop] = lse[owned.start : owned.stop] = math.nan
        if pages is None or not 0 <= length <= min(len(pages) * page_size, max_length):
            continue
        if count != len(owned) or count > options.max_q_len or not 0 <= start < 2**31:
            continue

        for i, token in enumerate(owned):
            new_keys = [j for j in range(count) if (j <= i if tree_mask is None else tree_mask[token][j])]
            keys, distances = _visible_keys(max(length - start, 0) - count, new_keys, options.window)
            page, offset = pages[keys // page_size], start + keys % page_size
            if ((page < 0) | (page >= page_count)).any():
                continue
            page, offset, distances = torch.stack([page, offset, distances]).to(q.device)
            k, v = k_cache[page, offset], v_cache[page, offset]
            out[token], lse[token] = _attend(queries[token], k, v, distances, sm_scale, options)

    return out.to(result_dtype(q)), lse / math.log(2) if options.lse_base2 else lse


def _visible_keys(prefix: int, new_keys: list[int], window: int | None) -> tuple[Tensor, Tensor]:
    """The indices of the keys that a query sees, and how many positions before it each one lies.

    The query sees `prefix` old keys and then its `new_keys`, which take consecutive positions even when
    they are scattered, as a node's ancestors in a draft tree are.
    """
    old = torch.arange(max(prefix, 0))
    keys = torch.cat([old, prefix + torch.tensor(new_keys, dtype=torch.int64)])
    positions = torch.cat([old, prefix + torch.arange(len(new_keys))])
    distances = prefix + max(len(new_keys), 1) - 1 - positions
    visible = keys >= 0
    if window is not None:
        visible &= distances < window
    return keys[visible], distances[visible]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, distances: Tensor, sm_scale: float, options: _Options
) -> tuple[Tensor, Tensor]:
    """One token's output [Hq, D] and LSE [Hq], from q [Hq, D] and all of k, v [keys, Hkv, D]."""
    keys, kv_heads, _ = k.shape
    k, v = k.to(q.dtype), v.to(q.dtype)
    for scale in (options.q_scale, options.k_scale):
        if scale is not None:
            k = k * scale.to(q.dtype).reshape(-1, 1)
    if options.v_scale is not None:
        v = v * options.v_scale.to(q.dtype).reshape(-1, 1)

    logits = torch.einsum("hgd,nhd->hgn", sm_scale * q.unflatten(0, (kv_heads, -1)), k).flatten(0, 1)
    if options.soft_cap is not None:
        logits = options.soft_cap * torch.tanh(logits / options.soft_cap)
    if options.alibi_slopes is not None:
        logits = logits - options.alibi_slopes.to(q.dtype)[:, None] * distances
    if options.sinks is not None:
        logits = torch.cat([logits, options.sinks.to(q.dtype)[:, None]], dim=1)

    weights = logits.softmax(dim=1)[:, :keys]  # A sink's value is 0
    out = torch.einsum("hgn,nhd->hgd", weights.unflatten(0, (kv_heads, -1)), v).flatten(0, 1)
    return out, logits.logsumexp(dim=1)


def merge_state(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    *,
    lse_base2: bool = False,
    lse_head_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """`merge_states` of two parts."""
    if lse_head_major:
        s_a, s_b = s_a.T, s_b.T
    v, s = merge_states(torch.stack([v_a, v_b], dim=1), torch.stack([s_a, s_b], dim=1), lse_base2=lse_base2)
    return v, s.T.contiguous() if lse_head_major else s


def merge_states(v: Tensor, s: Tensor, *, lse_base2: bool = False) -> tuple[Tensor, Tensor]:
    """The parts' outputs, weighted by the softmax of their LSEs. A part with an infinite LSE is empty."""
    dtype = torch.promote_types(v.dtype, torch.float32)
    log_of_base = math.log(2) if lse_base2 else 1.0
    empty = s.isinf()
    logits = (s.to(dtype) * log_of_base).masked_fill(empty, -math.inf)
    terms = logits.softmax(dim=1)[..., None] * v.to(dtype)
    out = terms.masked_fill(empty[..., None], 0).sum(dim=1)
    return out.to(v.dtype).contiguous(), (logits.logsumexp(dim=1) / log_of_base).contiguous()


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores k / k_scale and v / v_scale, divided in fp32, in the slots that exist."""
    page_count, page_size = k_cache.shape[:2]
    slots = slots.long()
    exists = (slots >= 0) & (slots < page_count * page_size)
    slots = slots[exists]
    for cache, new, scale in ((k_cache, k, k_scale), (v_cache, v, v_scale)):
        values = new[exists].float()
        if scale is not None:
            values = values / scale.float().reshape(-1, 1)
        if cache.dtype.itemsize == 1:
            largest = torch.finfo(cache.dtype).max
            values = values.clamp(-largest, largest)
        cache[slots // page_size, slots % page_size] = values.to(cache.dtype)
