"""Multi-head latent attention (MLA) over a paged cache."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing, returns_out_and_lse


def mla_paged_decode(
    q: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float,
    *,
    seq_lens: Tensor | None = None,
    lse_base2: bool = False,
    q_indptr: Tensor | None = None,
    max_q_len: int = 1,
    tree_mask: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Latent attention of each request's newest token, or tokens. All heads share the keys.

    A key's logit is `sm_scale * (q . latent + q_rope . rope)`, and its value is its latent.

    Args:
        q: [B, H, L], or [T, H, L] with `q_indptr`, where L is 256 or 512: the query with the keys'
            up-projection absorbed. In fp16 or bf16, or in float8_e4m3fn for FP8 arithmetic and a bf16 output.
        q_rope: [B, H, 64] or [T, H, 64], its rotary part.
        latent_cache: [pages, page_size, L] with any outer strides. In q's dtype, or FP8.
        rope_cache: [pages, page_size, 64]. One cache of 576 columns is `*cache.split([512, 64], dim=2)`.
        kv_indptr: [B + 1]. Request b's pages are `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`.
        kv_indices: The flat list of page ids, or a block table [B, max_pages] when `kv_indptr` is None.
        sm_scale: The model's own. It follows from the head size before absorption, so it has no default.
        seq_lens: [B], the tokens that each request holds. Optional only with `kv_indptr` and page size 1.
        lse_base2: Return the LSE in base 2, not as a natural logarithm.
        q_indptr: [B + 1]. Request b owns the query tokens `q[q_indptr[b]:q_indptr[b + 1]]`. They are the last
            of its keys, so `seq_lens` counts them, and each sees the keys up to its own.
        max_q_len: The most query tokens that a request may own. Up to 128 with a `tree_mask`.
        tree_mask: bool [T, max_q_len]. Which of its request's new keys a token sees, in place of the causal
            rule.
        q_scale: One element. The real values of both parts of the query are the stored ones times this.
        kv_scale: One element. The real values of both caches are the stored ones times this.
        batch_invariant: Make a token's bits independent of the rest of the batch, at some cost in speed.

    Returns:
        The output, shaped as `q`, and the fp32 log-sum-exp (LSE) of the logits, [B, H] or [T, H]. They are
        0 and -inf for a token with no keys, and NaN for a request whose length or pages are out of range.
    """
    return torch.ops.decodeops.mla_paged_decode.default(
        q,
        q_rope,
        latent_cache,
        rope_cache,
        kv_indptr,
        kv_indices,
        sm_scale,
        seq_lens=seq_lens,
        lse_base2=lse_base2,
        q_indptr=q_indptr,
        max_q_len=max_q_len,
        tree_mask=tree_mask,
        q_scale=q_scale,
        kv_scale=kv_scale,
        batch_invariant=batch_invariant,
    )


def mla_paged_decode_out(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    sm_scale: float,
    *,
    seq_lens: Tensor | None = None,
    lse_base2: bool = False,
    q_indptr: Tensor | None = None,
    max_q_len: int = 1,
    tree_mask: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> None:
    """`mla_paged_decode` into `out`, which needs unit inner stride, and into `lse` unless that is None."""
    torch.ops.decodeops.mla_paged_decode_out.default(
        out,
        lse,
        q,
        q_rope,
        latent_cache,
        rope_cache,
        kv_indptr,
        kv_indices,
        sm_scale,
        seq_lens=seq_lens,
        lse_base2=lse_base2,
        q_indptr=q_indptr,
        max_q_len=max_q_len,
        tree_mask=tree_mask,
        q_scale=q_scale,
        kv_scale=kv_scale,
        batch_invariant=batch_invariant,
    )


def sparse_mla_decode(
    q: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    slots: Tensor,
    sm_scale: float,
    *,
    counts: Tensor | None = None,
    lse_base2: bool = False,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`mla_paged_decode` over a list of cache slots for each token.

    Args:
        q: bf16 [T, H, 512].
        q_rope: bf16 [T, H, 64].
        cache: bf16 [pages, page_size, 576], or uint8 [pages, page_size, 656] as `append_latent` writes it.
        slots: [T, k], each `page * page_size + offset`. Negative entries, wherever they are, are no keys.
        sm_scale: The model's own.
        counts: [T]. Only so many of a token's first entries are read.
        lse_base2: Return the LSE in base 2, not as a natural logarithm.
        batch_invariant: Make a token's bits independent of the rest of the batch, at some cost in speed.

    Returns:
        The output, shaped as `q`, and the fp32 log-sum-exp [T, H]. They are 0 and -inf for a token with no
        keys, and NaN for one with a slot past the cache or a count out of range.
    """
    return torch.ops.decodeops.sparse_mla_decode.default(
        q, q_rope, cache, slots, sm_scale, counts=counts, lse_base2=lse_base2, batch_invariant=batch_invariant
    )


register("sparse_mla_decode", returns_out_and_lse, reference.sparse_mla_decode)
register("mla_paged_decode", returns_out_and_lse, reference.mla_paged_decode)
register("mla_paged_decode_out", returns_nothing, reference.mla_paged_decode)
