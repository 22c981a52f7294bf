"""Rotary position embedding, alone, with the cache write, and with attention too."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


def rope(
    q: Tensor, k: Tensor | None, cos_sin: Tensor, positions: Tensor, *, interleaved: bool = False
) -> None:
    """Rotates the first R elements of each head of `q` and `k`, in place.

    Args:
        q: Float [T, Hq, D].
        k: [T, Hkv, D] in q's dtype, or None.
        cos_sin: Float [max_positions, R]: R/2 cosines, then R/2 sines. R is even and at most D.
        positions: [T]. One outside the table makes the token's rotated elements NaN.
        interleaved: Pair i is elements (2i, 2i + 1), as in GPT-J, rather than (i, i + R/2), as in Llama.
    """
    torch.ops.decodeops.rope.default(q, k, cos_sin, positions, interleaved=interleaved)


register("rope", returns_nothing, reference.rope)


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
    """`rope` and `append_kv` in one kernel: rotates `q` in place, and caches the rotated `k` and plain `v`.

    `k` itself is not changed. The other arguments are those of the two ops, and:

    Args:
        q_norm: Float [D]. Each head of `q` first goes through `rmsnorm` with this weight, as in Qwen3.
        k_norm: The same for `k`.
        norm_eps: That of both norms.
    """
    torch.ops.decodeops.rope_append_kv.default(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cos_sin,
        positions,
        slots,
        interleaved=interleaved,
        q_norm=q_norm,
        k_norm=k_norm,
        norm_eps=norm_eps,
        k_scale=k_scale,
        v_scale=v_scale,
    )


register("rope_append_kv", returns_nothing, reference.rope_append_kv)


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
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """`rope_append_kv` inside `gqa_paged_decode`'s kernel, for one new token of each request.

    The other arguments are those of the two ops, and:

    Args:
        out: Receives attention over a request's cached keys and its new one. As `q`.
        k_cache: In q's dtype or float8_e4m3fn.
        q: fp16 or bf16 [B, Hq, D], with D up to 128. It is not changed.
        cos_sin: Its width is a multiple of 16.
        slots: [B]. None may hold a key that this call reads.
        cache_lens: [B], the tokens that each request holds before its new one.
    """
    torch.ops.decodeops.rope_paged_decode.default(
        out,
        k_cache,
        v_cache,
        q,
        k,
        v,
        cos_sin,
        positions,
        slots,
        kv_indptr,
        kv_indices,
        cache_lens,
        sm_scale,
        window=window,
        interleaved=interleaved,
        q_norm=q_norm,
        k_norm=k_norm,
        norm_eps=norm_eps,
        k_scale=k_scale,
        v_scale=v_scale,
    )


register("rope_paged_decode", returns_nothing, reference.rope_paged_decode)
