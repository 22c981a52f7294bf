"""Rotary position embedding, alone and with the cache write."""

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
