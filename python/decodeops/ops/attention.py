"""Decode attention over dense and paged KV caches, the merging of partial results, and the cache write."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing, returns_out_and_lse

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AttentionOptions(TypedDict, total=False):
    """The keywords that `flash_decode`, `gqa_paged_decode` and their out forms share. All are off by default.

    Attributes:
        lse_base2: Return the LSE in base 2, not as a natural logarithm.
        q_indptr: [B + 1]. Request b owns the query tokens `q[q_indptr[b]:q_indptr[b + 1]]`. They are the last
            of its keys, so `seq_lens` counts them, and each sees the keys up to its own.
        max_q_len: The most query tokens that a request may own: 1 by default, at most 128 in a tree.
        tree_mask: bool [T, max_q_len]. Which of its request's new keys a token sees, in place of the causal
            rule. A token's position is then its depth in the tree.
        k_scale: One element, or [Hkv]. The real K is the stored K times this.
        v_scale: The same for V.
        q_scale: The same for q, whose heads share the scale of their KV head.
        window: How many keys a query sees, its own included. Older ones are not read.
        soft_cap: Logits become `soft_cap * tanh(logit / soft_cap)`.
        sinks: [Hq]. One more logit for each head, whose value is 0.
        alibi_slopes: [Hq]. Logits fall by this much for each position between key and query.
        batch_invariant: Make a token's bits independent of the rest of the batch, at some cost in speed.
    """

    lse_base2: bool
    q_indptr: Tensor | None
    max_q_len: int
    tree_mask: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_scale: Tensor | None
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    batch_invariant: bool


def flash_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_lens: Tensor | None = None,
    sm_scale: float | None = None,
    *,
    seq_starts: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]:
    """Attention of each request's newest token, or tokens, over a dense KV cache.

    Args:
        q: [B, Hq, D], or [T, Hq, D] with `q_indptr`. D is a multiple of 8, up to 512. A float8_e4m3fn q
            asks for FP8 arithmetic, and gives a bf16 output.
        k: [B, S, Hkv, D], or [B, S, D] for one KV head. In q's dtype, or FP8 under a 16-bit q.
        v: As `k`.
        seq_lens: [B], the tokens that each request holds. All S of them by default.
        sm_scale: The factor on q . k. D ** -0.5 by default.
        seq_starts: [B], the slot of each request's first key. Those before it are padding, which `seq_lens`
            counts and nothing reads.
        options: See `AttentionOptions`.

    Returns:
        The output, shaped as `q`, and the fp32 log-sum-exp (LSE) of the logits, [B, Hq] or [T, Hq]. They are
        0 and -inf for a token with no keys, and NaN for a request whose length is out of range.
    """
    return torch.ops.decodeops.flash_decode.default(
        q, k, v, seq_lens, sm_scale, seq_starts=seq_starts, **options
    )


def flash_decode_out(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_lens: Tensor | None = None,
    sm_scale: float | None = None,
    *,
    seq_starts: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> None:
    """`flash_decode` into `out`, which needs unit inner stride, and into `lse` unless that is None."""
    torch.ops.decodeops.flash_decode_out.default(
        out, lse, q, k, v, seq_lens, sm_scale, seq_starts=seq_starts, **options
    )


def gqa_paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float | None = None,
    *,
    seq_lens: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]:
    """Attention of each request's newest token, or tokens, over a paged KV cache.

    Args:
        q: [B, Hq, D], or [T, Hq, D] with `q_indptr`. D is a multiple of 8, up to 512. A float8_e4m3fn q
            asks for FP8 arithmetic, and gives a bf16 output.
        k_cache: [pages, page_size, Hkv, D] with any outer strides. In q's dtype, or FP8 under a 16-bit q.
        v_cache: As `k_cache`.
        kv_indptr: [B + 1]. Request b's pages are `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`.
        kv_indices: The flat list of page ids, or a block table [B, max_pages] when `kv_indptr` is None.
        sm_scale: The factor on q . k. D ** -0.5 by default.
        seq_lens: [B], the tokens that each request holds. Optional only with `kv_indptr` and page size 1.
        options: See `AttentionOptions`.

    Returns:
        The output, shaped as `q`, and the fp32 log-sum-exp (LSE) of the logits, [B, Hq] or [T, Hq]. They are
        0 and -inf for a token with no keys, and NaN for a request whose length or pages are out of range.
    """
    return torch.ops.decodeops.gqa_paged_decode.default(
        q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale, seq_lens=seq_lens, **options
    )


def gqa_paged_decode_out(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float | None = None,
    *,
    seq_lens: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> None:
    """`gqa_paged_decode` into `out`, which needs unit inner stride, and into `lse` unless that is None."""
    torch.ops.decodeops.gqa_paged_decode_out.default(
        out, lse, q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale, seq_lens=seq_lens, **options
    )


register("flash_decode", returns_out_and_lse, reference.flash_decode)
register("flash_decode_out", returns_nothing, reference.flash_decode)
register("gqa_paged_decode", returns_out_and_lse, reference.gqa_paged_decode)
register("gqa_paged_decode_out", returns_nothing, reference.gqa_paged_decode)


def merge_state(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    *,
    lse_base2: bool = False,
    lse_head_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention over two disjoint sets of keys, from attention over each.

    Args:
        v_a: [T, H, D], the output over the first set.
        s_a: fp32 [T, H], its LSE. Where that is infinite the set is empty, whatever `v_a` holds.
        v_b: The output over the second set.
        s_b: Its LSE.
        lse_base2: The LSEs, given and returned, are in base 2.
        lse_head_major: The LSEs, given and returned, are [H, T].

    Returns:
        The output and LSE over both sets: 0 and -inf where both are empty.
    """
    return torch.ops.decodeops.merge_state.default(
        v_a, s_a, v_b, s_b, lse_base2=lse_base2, lse_head_major=lse_head_major
    )


def merge_state_out(
    out: Tensor,
    lse: Tensor | None,
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    *,
    lse_base2: bool = False,
    lse_head_major: bool = False,
) -> None:
    """`merge_state` into `out`, and into `lse` unless that is None. They may be one input's own tensors."""
    torch.ops.decodeops.merge_state_out.default(
        out, lse, v_a, s_a, v_b, s_b, lse_base2=lse_base2, lse_head_major=lse_head_major
    )


def _merge_state_fake(v_a: Tensor, s_a: Tensor, *args: object, **options: object) -> tuple[Tensor, Tensor]:
    return v_a.new_empty(v_a.shape), s_a.new_empty(s_a.shape)


register("merge_state", _merge_state_fake, reference.merge_state)
register("merge_state_out", returns_nothing, reference.merge_state)


def merge_states(v: Tensor, s: Tensor, *, lse_base2: bool = False) -> tuple[Tensor, Tensor]:
    """`merge_state` for any number P of parts: v [T, P, H, D] and s [T, P, H] give [T, H, D] and [T, H]."""
    return torch.ops.decodeops.merge_states.default(v, s, lse_base2=lse_base2)


def _merge_states_fake(v: Tensor, s: Tensor, **options: object) -> tuple[Tensor, Tensor]:
    tokens, _, heads, head_size = v.shape
    return v.new_empty(tokens, heads, head_size), s.new_empty(tokens, heads)


register("merge_states", _merge_states_fake, reference.merge_states)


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
    """Writes new keys and values into a KV cache, in place. An FP8 cache saturates at its largest value.

    Args:
        k_cache: [pages, page_size, Hkv, D], or a dense [B, S, Hkv, D]. In k's dtype, or FP8 under a 16-bit k.
        v_cache: As `k_cache`.
        k: [T, Hkv, D].
        v: As `k`.
        slots: [T], each `page * page_size + offset`. A slot outside the cache, such as -1, is skipped.
        k_scale: One element, or [Hkv]. What is stored is `k / k_scale`.
        v_scale: The same for `v`.
    """
    torch.ops.decodeops.append_kv.default(k_cache, v_cache, k, v, slots, k_scale=k_scale, v_scale=v_scale)


register("append_kv", returns_nothing, reference.append_kv)
