"""SGLang's Triton back end, with our ops in the place of its kernels for decoding and for drafts.

That back end still builds the indices, writes the cache and chooses each layer's window and pool.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations.sglang.cache import attend, unsupported
from decodeops.integrations.sglang.drafts import DraftKernel


def create_backend(runner: Any) -> Any:
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    backend = ATTENTION_BACKENDS["triton"](runner)
    if backend.dcp_size > 1:
        log_fallback("attention", "decode context parallelism is not supported")
        return backend
    kernel = DecodeKernel(backend.decode_attention_fwd, backend.enable_deterministic)
    backend.decode_attention_fwd = torch.compiler.disable(kernel.__call__)  # As SGLang wraps its own
    if backend.num_draft_tokens:
        _take_drafts(backend)
    return backend


def _take_drafts(backend: Any) -> None:
    from sglang.srt.runtime_context import get_spec

    reasons: dict[str, object] = {
        "it needs --speculative-attention-mode decode": get_spec().speculative_attention_mode != "decode",
        "deterministic inference is not supported": backend.enable_deterministic,
        "it has a split kernel of its own for chains": backend.use_verify_splitkv,
    }
    if reason := first_used(reasons):
        log_fallback("the verification of drafts", reason)
    else:
        kernel = DraftKernel(backend.extend_attention_fwd, backend.use_mla)
        backend.extend_attention_fwd = torch.compiler.disable(kernel.__call__)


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
        if feature := unsupported(q, k_buffer, v_buffer, o, **options):
            log_fallback("attention", f"{feature} is not supported")
            tensors = q, k_buffer, v_buffer, o, kv_indptr, kv_indices
            splits = attn_logits, attn_lse, num_kv_splits, max_kv_splits
            self.stock(*tensors, *splits, sm_scale, k_scale, v_scale, **options)
            return
        attend(
            o,
            None,
            q,
            k_buffer,
            v_buffer,
            (kv_indptr[: len(q) + 1], kv_indices),
            sm_scale,
            k_scale,
            v_scale,
            has_mla=options.get("has_mla", False),
            soft_cap=options.get("logit_cap") or None,
            sinks=options.get("sinks"),
            batch_invariant=self.batch_invariant,
        )
