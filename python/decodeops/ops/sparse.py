"""Vertical-and-slash sparse attention for long prompts. A request's queries form G groups of 64."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing, returns_out_and_lse
from decodeops.reference.sparse import GROUP_QUERIES, Lists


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
    """Turns each head's chosen columns and diagonals into the lists that `sparse_attention` takes.

    Args:
        verticals: [B, H, NV], ascending: keys that every query sees. Those that do not exist are ignored.
        slashes: [B, H, NS], descending: diagonals. On slash s, query i sees key `i + kv_len - q_len - s`.
            Negative ones are ignored.
        q_lens: [B].
        kv_lens: [B].
        max_q_len: At least every one of `q_lens`. G is this over 64, rounded up.
        causal: If false, the queries come after all the keys, and on slash s query i sees `i + kv_len - s`.
        vertical_counts: [H]: how many of its verticals each head uses, from the first on. All by default.
        slash_counts: The same for slashes.

    Returns:
        `block_count` [B, H, G], `block_offset` [B, H, G, NS], `column_count` [B, H, G] and `column_index`
        [B, H, G, NV], all int32. Blocks of 64 keys cover the slashes, and the columns are the verticals that
        they miss. Both counts are -1 if a length or count is out of range, or the choices are out of order.
    """
    return torch.ops.decodeops.vertical_slash_indices.default(
        verticals, slashes, q_lens, kv_lens, max_q_len,
        causal=causal, vertical_counts=vertical_counts, slash_counts=slash_counts,
    )  # fmt: skip


def _vertical_slash_indices_fake(
    verticals: Tensor, slashes: Tensor, q_lens: Tensor, kv_lens: Tensor, max_q_len: int, **options: object
) -> Lists:
    def new(*width: int) -> Tensor:
        groups = (max_q_len + GROUP_QUERIES - 1) // GROUP_QUERIES
        return verticals.new_empty((*verticals.shape[:2], groups, *width), dtype=torch.int32)

    return new(), new(slashes.shape[2]), new(), new(verticals.shape[2])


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
    """Attention in which each group of 64 queries sees only the keys on its lists.

    Args:
        q: fp16 or bf16 [B, S, Hq, D], or [T, Hq, D] with `q_indptr`. D is a multiple of 8, up to 128.
        k: [B, Skv, Hkv, D], or [Tkv, Hkv, D] with `kv_indptr`.
        v: As `k`.
        block_count: [B, Hq, G]: how many entries of `block_offset` count.
        block_offset: [B, Hq, G, NS]: the first keys of blocks of 64, counted from the request's first.
        column_count: [B, Hq, G]: how many entries of `column_index` count.
        column_index: [B, Hq, G, NV]: single keys. A key that is listed twice counts twice.
        sm_scale: The factor on q . k. D ** -0.5 by default.
        causal: Hide from query i the keys after its position, which is `i + kv_len - q_len`.
        q_indptr: [B + 1]. Request b owns `q[q_indptr[b]:q_indptr[b + 1]]`, at most 64 * G tokens.
        kv_indptr: The same for `k` and `v`. Give both or neither.
        soft_cap: Logits become `soft_cap * tanh(logit / soft_cap)`.
        alibi_slopes: [Hq] or [B, Hq]. Logits fall by this much for each position between key and query.
        lse_base2: Return the LSE in base 2, not as a natural logarithm.

    Returns:
        The output, shaped as `q`, and the fp32 log-sum-exp (LSE), shaped as `q` without D. They are 0 and
        -inf for a query with no keys, and NaN for a group with a count or entry that is out of range.
    """
    return torch.ops.decodeops.sparse_attention.default(
        q, k, v, block_count, block_offset, column_count, column_index, sm_scale,
        causal=causal, q_indptr=q_indptr, kv_indptr=kv_indptr,
        soft_cap=soft_cap, alibi_slopes=alibi_slopes, lse_base2=lse_base2,
    )  # fmt: skip


def sparse_attention_out(
    out: Tensor,
    lse: Tensor | None,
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
) -> None:
    """`sparse_attention`, into the caller's tensors. `lse` may be None, and `out` may be `q`."""
    torch.ops.decodeops.sparse_attention_out.default(
        out, lse, q, k, v, block_count, block_offset, column_count, column_index, sm_scale,
        causal=causal, q_indptr=q_indptr, kv_indptr=kv_indptr,
        soft_cap=soft_cap, alibi_slopes=alibi_slopes, lse_base2=lse_base2,
    )  # fmt: skip


register("vertical_slash_indices", _vertical_slash_indices_fake, reference.vertical_slash_indices)
register("sparse_attention", returns_out_and_lse, reference.sparse_attention)
register("sparse_attention_out", returns_nothing, reference.sparse_attention)
