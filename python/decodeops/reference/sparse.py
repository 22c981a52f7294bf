"""Vertical-and-slash sparse attention, and the lists of keys that it attends over."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_QUERIES = 64
BLOCK_KEYS = 64
MAX_HEAD_SIZE = 128
MAX_LENGTH = 2**30

Lists = tuple[Tensor, Tensor, Tensor, Tensor]


def vertical_slash_indices(
    verticals: Tensor,
    slashes: Tensor,
    q_lens: Tensor,
    kv_lens: Tensor,
    max_q_len: int,
    *,
    causal: bool = True,
    vertical_counts: Tensor | None = None,
    slash_counts: Tensor | None = None,
) -> Lists:
    """Works on [requests, heads, groups, choices], all at once but for the slashes, which go in order."""
    verticals, slashes = verticals.long()[:, :, None], slashes.long()[:, :, None]
    q_len, kv_len = q_lens.long().view(-1, 1, 1, 1), kv_lens.long().view(-1, 1, 1, 1)
    first_query = GROUP_QUERIES * torch.arange(-(-max_q_len // GROUP_QUERIES), device=slashes.device)[:, None]
    reach = kv_len - (q_len if causal else 0) + first_query + GROUP_QUERIES  # Where slash 0 leaves the group
    is_vertical, bad_vertical_count = _counted(verticals, vertical_counts)
    is_slash, bad_slash_count = _counted(slashes, slash_counts)

    has_queries = first_query < q_len
    disordered = (is_vertical & (verticals < _previous(verticals))).any(dim=3, keepdim=True)
    disordered |= (is_slash & (slashes > _previous(slashes))).any(dim=3, keepdim=True)
    bad_lengths = (q_len < 0) | (q_len > max_q_len) | (kv_len < 0) | (kv_len > MAX_LENGTH)
    broken = bad_lengths | bad_vertical_count | bad_slash_count | (disordered & has_queries)
    live = has_queries & ~broken

    # A slash that sticks out of the blocks so far gets one more, from the first of its keys that they lack.
    ends = torch.where(live & is_slash & (slashes >= 0), reach - slashes, 0)
    offsets, covered = torch.empty_like(ends), torch.zeros_like(live, dtype=torch.int64)[..., 0]
    for i, end in enumerate(ends.unbind(3)):
        offset = torch.maximum(covered, end - BLOCK_KEYS)
        offsets[..., i] = offset.where(end > covered, MAX_LENGTH)
        covered = torch.where(end > covered, offset + BLOCK_KEYS, covered)
    offsets = offsets.where(offsets < kv_len, 2 * MAX_LENGTH).sort().values

    # A key lies in a block if more blocks have started than ended by then.
    keys = verticals.expand(*live.shape[:3], -1).contiguous()
    started, ended = (torch.searchsorted(offsets + step, keys, right=True) for step in (0, BLOCK_KEYS))
    is_new = verticals > _previous(verticals)
    is_new[..., :1] = True
    is_column = (
        live & is_vertical & is_new & (keys >= 0) & (keys < reach.minimum(kv_len)) & (started == ended)
    )
    columns = keys.where(is_column, 2 * MAX_LENGTH).sort().values
    return *_as_list(offsets, broken), *_as_list(columns, broken)


def _counted(choices: Tensor, counts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Which choices count, and which heads have a count that cannot be."""
    width = choices.shape[3]
    count = choices.new_tensor(width) if counts is None else counts.long().view(-1, 1, 1)
    return torch.arange(width, device=choices.device) < count, (count < 0) | (count > width)


def _previous(choices: Tensor) -> Tensor:
    return torch.cat([choices[..., :1], choices[..., :-1]], dim=3)


def _as_list(entries: Tensor, broken: Tensor) -> tuple[Tensor, Tensor]:
    is_entry = entries < MAX_LENGTH
    count = is_entry.sum(dim=3).masked_fill(broken[..., 0], -1)
    return count.int().contiguous(), entries.where(is_entry, 0).int().contiguous()


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    sm_scale: float | None = None,
    *,
    causal: bool = True,
    q_indptr: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    lse_base2: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each group of queries attends to the keys that its lists name. Fixed lengths are packed ones too."""
    requests, heads, groups = block_count.shape
    dtype = torch.promote_types(q.dtype, torch.float32)
    q_ranges = _ranges(q, q_indptr, groups * GROUP_QUERIES)
    kv_ranges = _ranges(k, kv_indptr, MAX_LENGTH)
    queries, k, v = (tensor.flatten(0, -3) for tensor in (q, k, v))
    sm_scale = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    kv_head = torch.arange(heads, device=q.device)[:, None] // (heads // k.shape[1])

    unowned = math.nan if None in q_ranges else 0.0
    out = queries.new_full(queries.shape, unowned, dtype=dtype)
    lse = queries.new_full(queries.shape[:2], unowned - math.inf, dtype=dtype)
    for request, (tokens, keys) in enumerate(zip(q_ranges, kv_ranges, strict=True)):
        if tokens is None:
            continue
        if keys is None:
            out[tokens.start : tokens.stop] = lse[tokens.start : tokens.stop] = math.nan
            continue
        # Index -1 finds a row of zeros, so that what is not listed has no effect.
        own_k, own_v = (F.pad(x[keys.start : keys.stop], (0, 0, 0, 0, 0, 1)).to(dtype) for x in (k, v))
        for group, first in enumerate(tokens[::GROUP_QUERIES]):
            rows = slice(first, min(first + GROUP_QUERIES, tokens.stop))
            position = torch.arange(rows.start, rows.stop, device=q.device)[:, None] + len(keys) - tokens.stop
            lists = (
                x[request, :, group].long() for x in (block_count, block_offset, column_count, column_index)
            )
            listed, broken = _listed_keys(len(keys), *lists)
            if causal:
                listed = listed.where(listed <= position[-1], -1)

            logits = sm_scale * queries[rows].transpose(0, 1).to(dtype) @ own_k[listed, kv_head].mT
            if soft_cap is not None:
                logits = soft_cap * torch.tanh(logits / soft_cap)
            distance = position - listed[:, None]
            if alibi_slopes is not None:
                logits -= (
                    alibi_slopes.expand(requests, heads)[request, :, None, None].to(dtype) * distance.abs()
                )
            logits.masked_fill_((listed[:, None] < 0) | (causal & (distance < 0)), -math.inf)

            total = logits.logsumexp(dim=2).masked_fill(broken[:, None], math.nan)
            values = (logits - total[..., None]).exp() @ own_v[listed, kv_head]
            values = values.masked_fill(total.isneginf()[..., None], 0).masked_fill(
                broken[:, None, None], math.nan
            )
            out[rows], lse[rows] = values.transpose(0, 1), total.T

    return out.to(q.dtype).view(q.shape), (lse / math.log(2) if lse_base2 else lse).view(q.shape[:-1])


def _ranges(rows: Tensor, indptr: Tensor | None, max_length: int) -> list[range | None]:
    """Each request's tokens, or None if they cannot be."""
    tokens = rows.shape[-3]
    if indptr is None:
        return [range(request * tokens, (request + 1) * tokens) for request in range(len(rows))]
    return [
        range(a, b) if 0 <= a <= b <= min(tokens, a + max_length) else None
        for a, b in pairwise(indptr.tolist())
    ]


def _listed_keys(
    kv_len: int, block_count: Tensor, block_offset: Tensor, column_count: Tensor, column_index: Tensor
) -> tuple[Tensor, Tensor]:
    """A group's keys [heads, keys], padded with -1, and the heads that have a bad count or entry."""
    parts, broken = [], torch.zeros_like(block_count, dtype=torch.bool)
    for count, entries, span in (block_count, block_offset, BLOCK_KEYS), (column_count, column_index, 1):
        broken |= (count < 0) | (count > entries.shape[1])
        entries = entries[:, : max(int(count.max()), 0)]
        is_counted = torch.arange(entries.shape[1], device=entries.device) < count[:, None]
        exists = (entries >= 0) & (entries < kv_len)
        broken |= (is_counted & ~exists).any(dim=1)
        keys = entries[..., None] + torch.arange(span, device=entries.device)
        parts.append(keys.where((is_counted & exists)[..., None] & (keys < kv_len), -1).flatten(1))
    return torch.cat(parts, dim=1), broken
