"""SGLang's Triton back end, with our ops in the place of its decode kernel.

That back end still builds the indices, writes the cache and chooses each layer's window and pool.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodeops import gqa_paged_decode_out, mla_paged_decode_out
from decodeops._dtypes import FP8S
from decodeops.integrations._fallback import first_set_option, log_fallback
from decodeops.reference.attention import MAX_HEAD_SIZE
from decodeops.reference.mla import LATENT_SIZE, ROPE_SIZE

_MLA_SIZES = [LATENT_SIZE, ROPE_SIZE]
# Keywords that say how the Triton kernel should divide its work, and nothing of the result.
_TUNING = ("page_size", "use_pdl", "enable_lean", "lean_", "uneven_batch", "stop_at_request_splits")


def create_backend(runner: Any) -> Any:
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    backend = ATTENTION_BACKENDS["triton"](runner)
    if backend.num_draft_tokens:
        log_fallback("the verification of drafts", "SGLang runs it as a prefill")
    if backend.dcp_size > 1:
        log_fallback("attention", "decode context parallelism is not supported")
    else:
        kernel = DecodeKernel(backend.decode_attention_fwd, backend.enable_deterministic)
        backend.decode_attention_fwd = torch.compiler.disable(kernel.__call__)  # As SGLang wraps its own
    return backend


@dataclass
class DecodeKernel:
    """Called as SGLang's `decode_attention_fwd` is, which gets the calls that we cannot take."""

    stock: Callable[..., None]
    batch_invariant: bool

    def __call__(
        self,
        q: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        o: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        attn_logits: Tensor,
        attn_lse: Tensor,
        num_kv_splits: Tensor,
        max_kv_splits: int,
        sm_scale: float,
        k_scale: float,
        v_scale: float,
        **options: Any,
    ) -> None:
        if feature := _unsupported(q, k_buffer, v_buffer, o, **options):
            log_fallback("attention", f"{feature} is not supported")
            tensors = q, k_buffer, v_buffer, o, kv_indptr, kv_indices
            splits = attn_logits, attn_lse, num_kv_splits, max_kv_splits
            self.stock(*tensors, *splits, sm_scale, k_scale, v_scale, **options)
            return
        indices = kv_indptr[: len(q) + 1], kv_indices  # They name tokens, whatever the page size
        value_scale = None if v_scale == 1 else q.new_full((1,), v_scale, dtype=torch.float32)
        if options.get("has_mla"):  # The values are a part of the keys, so one scale reaches both
            q_latent, q_rope = q.split(_MLA_SIZES, dim=2)
            latent_cache, rope_cache = k_buffer.split(_MLA_SIZES, dim=2)
            mla_paged_decode_out(
                o,
                None,
                q_latent,
                q_rope,
                latent_cache,
                rope_cache,
                *indices,
                sm_scale * k_scale / v_scale,
                kv_scale=value_scale,
                batch_invariant=self.batch_invariant,
            )
            return
        gqa_paged_decode_out(
            o,
            None,
            q,
            k_buffer.unsqueeze(1),
            v_buffer.unsqueeze(1),
            *indices,
            sm_scale * k_scale,
            v_scale=value_scale,
            soft_cap=options.get("logit_cap") or None,
            sinks=options.get("sinks"),
            batch_invariant=self.batch_invariant,
        )


def _unsupported(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    **others: Any,
) -> str | None:
    if name := first_set_option(others, _TUNING):
        return f"the option {name}"
    if xai_temperature_len > 0:
        return "the option xai_temperature_len"
    keys, values = list(k_buffer.shape[1:]), list(v_buffer.shape[1:])
    if has_mla:
        if logit_cap or sinks is not None or q.itemsize != 2:
            return "MLA with a soft cap, sinks or an fp32 query"
        is_readable = keys == [1, LATENT_SIZE + ROPE_SIZE] and values == [1, LATENT_SIZE]
    else:
        if q.shape[2] % 8 or q.shape[2] > MAX_HEAD_SIZE:
            return f"head size {q.shape[2]}"
        is_readable = len(keys) == 2 and keys == values
    if not is_readable:
        return f"a cache with keys of {keys} and values of {values}"
    cache_dtypes = (q.dtype, *FP8S) if q.itemsize == 2 else (q.dtype,)
    if k_buffer.dtype not in cache_dtypes or v_buffer.dtype != k_buffer.dtype or o.dtype != q.dtype:
        return f"a {q.dtype} query with a {k_buffer.dtype} cache and a {o.dtype} output"
    return None
