"""transformers' attention function, on the decode ops. What they cannot take goes to transformers' own."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from decodeops._dtypes import FLOATS
from decodeops.integrations.transformers.families import richest_backend
from decodeops.integrations.transformers.masks import Causal, Listed
from decodeops.ops.attention import gqa_paged_decode
from decodeops.reference.attention import MAX_HEAD_SIZE

_flash_decode = torch.ops.decodeops.flash_decode.default  # Eager decoding is bound by the host's time


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """From a query [B, Hq, T, D], and keys and values [B, Hkv, S, D], to [B, T, Hq, D]."""
    for name in ("indices", "block_indices"):  # Such a model may leave its choice of keys out of the mask
        if options.get(name) is not None:
            raise ValueError(
                f'attn_implementation="decodeops" does not support the sparse attention of '
                f'{type(module).__name__}, which passes {name}: use "sdpa"'
            )
    backend = richest_backend(type(module).__module__, type(getattr(module, "config", None)).__name__)
    soft_cap, sinks = options.get("softcap"), options.get("s_aux")
    keys = getattr(attention_mask, "decodeops_keys", None)
    # With no mask, one token sees every key. Several are a plain prompt, for which SDPA has FlashAttention.
    is_known = keys is not None or (attention_mask is None and query.shape[2] == 1)
    if (
        is_known
        and backend != "eager"
        and not dropout
        and options.get("position_bias") is None
        and options.get("cache") is None  # Continuous batching leaves its pages to the back end
        and _fits(query, key, value, attention_mask)
    ):
        if not isinstance(keys, Listed):
            return _over_runs(query, key, value, keys, scaling, soft_cap, sinks), None
        if sinks is None:
            return _over_lists(query, key, value, keys, scaling, soft_cap), None

    stock: Any = sdpa_attention_forward
    if backend in ("flash", "eager") or soft_cap is not None or sinks is not None:  # SDPA has neither
        stock = sys.modules[type(module).__module__].eager_attention_forward
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        attention_mask = _additive(attention_mask, query, key, is_causal and backend == "sdpa")
    return stock(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options)


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    batch, _, tokens, head_size = query.shape
    shape = key.shape
    return (
        shape == value.shape
        and shape[0] == batch
        and (mask is None or mask.shape == (batch, 1, tokens, shape[2]))
        and head_size % 8 == 0
        and head_size <= MAX_HEAD_SIZE
        and query.dtype == key.dtype == value.dtype
        and query.dtype in FLOATS
        and not (query.requires_grad or key.requires_grad or value.requires_grad)
        and key.stride(3) == value.stride(3) == 1
    )


def _over_runs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Causal | None,
    scaling: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    batch, _, tokens, _ = query.shape
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    seq_lens, seq_starts, window = keys or (None, None, None)
    options: dict[str, Any] = {
        "seq_starts": seq_starts,
        "window": window,
        "soft_cap": soft_cap,
        "sinks": sinks,
    }
    if tokens == 1:
        return _flash_decode(query.squeeze(2), key, value, seq_lens, scaling, **options)[0].unsqueeze(1)
    q_indptr = torch.arange(batch + 1, device=query.device) * tokens
    query = query.transpose(1, 2).flatten(0, 1)
    out, _ = _flash_decode(
        query, key, value, seq_lens, scaling, q_indptr=q_indptr, max_q_len=tokens, **options
    )
    return out.unflatten(0, (batch, tokens))


def _over_lists(
    query: Tensor, key: Tensor, value: Tensor, keys: Listed, scaling: float | None, soft_cap: float | None
) -> Tensor:
    """Each KV head of each row poses as a request, and each of its keys as a page."""
    batch, kv_heads, length, head_size = key.shape
    first_pages = torch.arange(batch * kv_heads, device=key.device).view(batch, kv_heads, 1) * length
    out, _ = gqa_paged_decode(
        query.reshape(batch * kv_heads, -1, head_size),
        key.reshape(-1, 1, 1, head_size),
        value.reshape(-1, 1, 1, head_size),
        None,
        (first_pages + keys.slots[:, None]).flatten(0, 1),
        scaling,
        seq_lens=keys.seq_lens.repeat_interleave(kv_heads),
        soft_cap=soft_cap,
    )
    return out.view(batch, 1, -1, head_size)


def _additive(mask: Tensor | None, query: Tensor, key: Tensor, implies_causal: bool) -> Tensor | None:
    """The mask as eager attention takes it. SDPA's is None where its own causal rule does the work."""
    if mask is None and implies_causal and query.shape[2] > 1:
        mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)
