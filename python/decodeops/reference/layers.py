"""Decoder layers, from the references of the ops that they are made of."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decodeops.reference.attention import gqa_paged_decode
from decodeops.reference.experts import expert_matrix, moe_gemv
from decodeops.reference.fusions import Fused, GateLayout
from decodeops.reference.gemv import product
from decodeops.reference.moe import moe_route
from decodeops.reference.rope import rope_append_kv

Optionals = Sequence[Tensor | None]


class _Projection(NamedTuple):
    weight: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    alpha: Tensor | None
    bias: Tensor | None
    group_size: int | None

    def dense(self, x: Tensor, out_dtype: torch.dtype | None = None, **fusions: Any) -> Tensor:
        fused, dtype = Fused(**fusions), torch.promote_types(x.dtype, torch.float32)
        matrix = expert_matrix(self.weight, self.scales, self.zeros, self.group_size, dtype)
        out = product(fused.normalized(x).to(dtype), matrix, batch_invariant=False)
        if self.alpha is not None:
            out = out * self.alpha
        if self.bias is not None:
            out = out + self.bias
        return fused.finished(out, out_dtype or x.dtype)

    def routed(self, x: Tensor, ids: Tensor, **options: Any) -> Tensor:
        weight, scales, zeros, alpha, bias, group_size = self
        return moe_gemv(weight, x, ids, scales, zeros, alpha, bias, group_size=group_size, **options)


def _entries(optionals: Optionals) -> Iterator[Tensor | None]:
    return iter(optionals) if optionals else repeat(None)


def decoder_layers(
    x: Tensor,
    k_caches: Sequence[Tensor],
    v_caches: Sequence[Tensor],
    norms: Sequence[Tensor],
    weights: Sequence[Tensor],
    scales: Optionals,
    zeros: Optionals,
    alphas: Optionals,
    biases: Optionals,
    head_norms: Optionals,
    cache_scales: Optionals,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    kv_indptr: Tensor | None,
    kv_indices: Tensor,
    seq_lens: Tensor,
    *,
    q_indptr: Tensor | None = None,
    group_size: int | None = None,
    gate_layout: GateLayout | None = None,
    norm_eps: float = 1e-6,
    window: int | None = None,
    top_k: int | None = None,
    renormalize: bool = False,
) -> None:
    """For each layer, x += attention(rmsnorm(x)), and then x += mlp(rmsnorm(x))."""
    sides = map(_entries, (scales, zeros, alphas, biases))
    projections = map(_Projection, weights, *sides, repeat(group_size))
    head_weights, scale_pairs = _entries(head_norms), _entries(cache_scales)
    max_q_len = 1 if q_indptr is None else len(x)
    for index, (k_cache, v_cache) in enumerate(zip(k_caches, v_caches, strict=True)):
        kv_heads, head_size = k_cache.shape[2:]
        heads = (
            next(projections)
            .dense(x, norm_weight=norms[2 * index], norm_eps=norm_eps)
            .unflatten(1, (-1, head_size))
        )
        q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        cached: dict[str, Any] = {"k_scale": next(scale_pairs), "v_scale": next(scale_pairs)}
        normed: dict[str, Any] = {
            "q_norm": next(head_weights),
            "k_norm": next(head_weights),
            "norm_eps": norm_eps,
        }
        rope_append_kv(q, k_cache, v_cache, k, v, cos_sin, positions, slots, **normed, **cached)
        attended, _ = gqa_paged_decode(
            q,
            k_cache,
            v_cache,
            kv_indptr,
            kv_indices,
            seq_lens=seq_lens,
            q_indptr=q_indptr,
            max_q_len=max_q_len,
            window=window,
            **cached,
        )
        hidden = next(projections).dense(attended.flatten(1), residual=x)

        norm: dict[str, Any] = {"norm_weight": norms[2 * index + 1], "norm_eps": norm_eps}
        gate: dict[str, Any] = {"gated": True, "gate_layout": gate_layout or "stacked"}
        if top_k is None:
            inner = next(projections).dense(hidden, **norm, **gate)
            x.copy_(next(projections).dense(inner, residual=hidden))
        else:
            logits = next(projections).dense(hidden, torch.promote_types(x.dtype, torch.float32), **norm)
            shares, ids = moe_route(logits, top_k, renormalize=renormalize)
            inner = next(projections).routed(hidden, ids, **norm, **gate)
            x.copy_(next(projections).routed(inner, ids, routing_weights=shares, residual=hidden))
