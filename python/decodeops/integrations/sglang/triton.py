"""Our ops in the place of the kernels of SGLang's `triton` back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations._replace import replaced
from decodeops.integrations.sglang.cache import attend, unsupported
from decodeops.integrations.sglang.drafts import DraftKernel
from decodeops.integrations.sglang.substitute import Forward


def decode(backend: Any, batch_invariant: bool) -> Forward:
    kernel = DecodeKernel(backend.decode_attention_fwd, batch_invariant)
    return _substitute(backend, backend.forward_decode, "decode_attention_fwd", kernel)


def verify(backend: Any) -> Forward:
    kernel = DraftKernel(backend.extend_attention_fwd, backend.use_mla)
    return _substitute(backend, backend.forward_extend, "extend_attention_fwd", kernel)


def prefill(backend: Any) -> Forward:
    kernel = PrefillKernel(backend.extend_attention_fwd_unified, backend.use_mla)
    return _substitute(backend, backend.forward_extend, "extend_attention_fwd_unified", kernel)


def _substitute(backend: Any, stock: Forward, name: str, kernel: Callable[..., None]) -> Forward:
    """This back end hands its kernels the query as it is, so it needs no blank."""
    return torch.compiler.disable(replaced(backend, name, kernel)(stock))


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


@dataclass
class PrefillKernel:
    """Called as SGLang's `extend_attention_fwd_unified` is, whose indices include the new tokens."""

    stock: Callable[..., None]
    has_mla: bool

    def __call__(
        self,
        q: Tensor,
        o: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        k_scale: float,
        v_scale: float,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        prefix_lens: Tensor,
        max_len_extend: int,
        **options: Any,
    ) -> None:
        if feature := self._unsupported(q, k_buffer, v_buffer, o, **options):
            log_fallback("prefill", f"{feature} is not supported")
            indices = qo_indptr, kv_indptr, kv_indices, prefix_lens
            self.stock(q, o, k_buffer, v_buffer, k_scale, v_scale, *indices, max_len_extend, **options)
            return
        earlier_keys = options.get("sliding_window_size", -1)
        attend(
            o,
            None,
            q,
            k_buffer,
            v_buffer,
            (kv_indptr[: len(qo_indptr)], kv_indices),
            options.get("sm_scale") or q.shape[-1] ** -0.5,
            k_scale,
            v_scale,
            has_mla=self.has_mla,
            q_indptr=qo_indptr,
            max_q_len=max_len_extend,
            window=earlier_keys + 1 if earlier_keys > 0 else None,
            soft_cap=options.get("logit_cap") or None,
            sinks=options.get("sinks"),
            batch_invariant=True,
        )

    def _unsupported(
        self,
        q: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        o: Tensor,
        is_causal: bool = True,
        sliding_window_size: int = -1,
        sm_scale: float | None = None,
        window_start_pos: Tensor | None = None,  # It moves queries and keys alike
        **others: Any,
    ) -> str | None:
        features = {
            "a prompt that is not causal": not is_causal,
            "MLA with a window": self.has_mla and sliding_window_size > 0,
        }
        return first_used(features) or unsupported(q, k_buffer, v_buffer, o, self.has_mla, **others)
