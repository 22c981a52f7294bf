"""Whole decoder layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing
from decodeops.reference.fusions import GateLayout


def decoder_layers(
    x: Tensor,
    k_caches: Sequence[Tensor],
    v_caches: Sequence[Tensor],
    norms: Sequence[Tensor],
    weights: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    zeros: Sequence[Tensor | None],
    alphas: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    head_norms: Sequence[Tensor | None],
    cache_scales: Sequence[Tensor | None],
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
    """Runs layers of Llama, Mistral or Qwen on `x`, in place, and writes their keys and values to the caches.

    On Hopper up to 8 tokens take one persistent kernel. Other calls take the separate kernels.
    The lists go layer by layer. One that may hold None may also be empty.

    Args:
        x: fp16 or bf16 [T, hidden]: the residual stream.
        k_caches: [pages, page_size, Hkv, D] for each layer, in x's dtype or FP8.
        v_caches: The same.
        norms: Two for each layer, [hidden] in x's dtype: before attention, and before the MLP.
        weights: Four for each layer: q, k and v stacked; the output projection; gates and ups; down. With
            `top_k` there are five: the router [E, hidden] comes third, and the last two begin with [E].
            The dtype tells the format, as in `moe_gemv`.
        scales: For each weight, as `moe_gemv` takes them: of INT4's or NVFP4's groups, or of FP8's blocks.
        zeros: For each weight: INT4's zero points.
        alphas: For each weight: fp32 scales of the whole matrix, or of its rows.
        biases: For each weight: floats, one for each row.
        head_norms: Two for each layer, [D] in x's dtype: the RMSNorms of q's heads and of k's.
        cache_scales: Two for each layer, of one value or [Hkv]: those of K and of V.
        cos_sin: As in `rope`, whose pairs are not interleaved here.
        positions: [T].
        slots: [T]: where the page table has each new token. A negative one skips the write, for padding.
        kv_indptr: As in `gqa_paged_decode`.
        kv_indices: The same.
        seq_lens: [requests], the new tokens included.
        q_indptr: [requests + 1], where a request has several new tokens. They attend causally.
        group_size: As in `gemv_int4`, for all INT4 weights.
        gate_layout: "stacked" by default: all gate rows, and then all up rows.
        norm_eps: That of every norm.
        window: The keys that a token sees, its own included.
        top_k: How many experts a token takes, by a softmax over the router's logits. None for a dense MLP.
        renormalize: Makes the weights of a token's experts add up to 1.
    """
    torch.ops.decodeops.decoder_layers.default(
        x,
        k_caches,
        v_caches,
        norms,
        weights,
        scales,
        zeros,
        alphas,
        biases,
        head_norms,
        cache_scales,
        cos_sin,
        positions,
        slots,
        kv_indptr,
        kv_indices,
        seq_lens,
        q_indptr=q_indptr,
        group_size=group_size,
        gate_layout=gate_layout,
        norm_eps=norm_eps,
        window=window,
        top_k=top_k,
        renormalize=renormalize,
    )


register("decoder_layers", returns_nothing, reference.decoder_layers)
