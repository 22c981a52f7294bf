"""Our ops in the place of `flash_attn_with_kvcache`, in SGLang's `fa3` back end."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodeops import gqa_paged_decode_out, mla_paged_decode_out
from decodeops.integrations._fallback import first_set_option, first_used
from decodeops.integrations._replace import replaced
from decodeops.integrations._rows import leading_rows
from decodeops.integrations.sglang.cache import unreadable
from decodeops.integrations.sglang.substitute import Declined, Forward, Query, with_kernel
from decodeops.reference.attention import MAX_TREE_TOKENS
from decodeops.reference.mla import split_latent

_KERNEL = "flash_attn_with_kvcache"
# Keywords that say how to divide the work, and the starts of new keys, which mean nothing without such keys.
_TUNING = ("num_splits", "scheduler_metadata", "pack_gqa", "max_seqlen_k", "cu_seqlens_k_new")


def decode(backend: Any, batch_invariant: bool) -> Forward:
    backend._get_scheduler_metadata = None  # A plan for each step. FlashAttention can make its own if it runs
    return _substitute(backend, backend.forward_decode, batch_invariant)


def verify(backend: Any) -> Forward:
    return _substitute(backend, backend.forward_extend, False)


def prefill(backend: Any) -> Forward:
    return _substitute(backend, backend.forward_extend, True, is_prefill=True)


def _substitute(backend: Any, stock: Forward, batch_invariant: bool, is_prefill: bool = False) -> Forward:
    # SGLang 1.0 calls a method, and 0.5 a function of the back end's module.
    owner = backend if hasattr(type(backend), _KERNEL) else sys.modules[type(backend).__module__]
    true = torch.ones((), dtype=torch.bool, device=backend.device)
    return with_kernel(
        stock,
        backend.kv_cache_dtype,
        lambda _, query: replaced(owner, _KERNEL, Kernel(query, true, batch_invariant, is_prefill)),
    )


@dataclass
class Kernel:
    """Called as `flash_attn_with_kvcache` is. For MLA, `q` and `k_cache` are the rotary parts."""

    query: Query
    true: Tensor  # Expands to a mask that hides nothing
    batch_invariant: bool
    is_prefill: bool

    def __call__(
        self,
        *,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_q: Tensor,
        max_seqlen_q: int,
        softmax_scale: float,
        causal: bool,
        qv: Tensor | None = None,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        k_descale: Tensor | None = None,
        v_descale: Tensor | None = None,
        return_softmax_lse: bool = False,
        out: Tensor | None = None,
        ver: int = 3,
        **others: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        parts = self.query.claim(q) if qv is None else self.query.claim(qv, q)
        dtype, unknown = parts[0].dtype, first_set_option(others, _TUNING)
        scales = [scale for scale in (k_descale, v_descale) if scale is not None]
        sees_later_tokens, has_window = not causal and max_seqlen_q > 1, tuple(window_size) != (-1, -1)
        features = {
            f"FlashAttention-{ver}": ver != 3,
            f"the option {unknown}": unknown,
            "a prompt that is not causal": self.is_prefill and not causal,
            f"a tree of more than {MAX_TREE_TOKENS} drafts": sees_later_tokens
            and max_seqlen_q > MAX_TREE_TOKENS,
            "a window that is not causal": sees_later_tokens and has_window,
            "a cache scale for each request": any(len(x) > 1 and x.stride(0) for x in scales),
            "sinks in attention that is merged from parts": sinks is not None and return_softmax_lse,
            "MLA with a window, a soft cap, sinks or scales": qv is not None
            and (has_window or softcap or sinks is not None or scales),
            "an output of another dtype": out is not None and out.dtype != dtype,
        }
        keys = [*k_cache.shape[2:-1], k_cache.shape[-1] + (0 if qv is None else v_cache.shape[-1])]
        cache = keys, list(v_cache.shape[2:]), k_cache.dtype, v_cache.dtype
        if feature := first_used(features) or unreadable(dtype, *cache, has_mla=qv is not None):
            raise Declined(feature)

        tokens, heads, _ = q.shape
        table = _whole_rows(page_table)
        rows = leading_rows(len(cache_seqlens), tokens, table, cache_seqlens, cu_seqlens_q, max_seqlen_q)
        out = parts[0].new_empty(tokens, heads, v_cache.shape[-1]) if out is None else out
        lse = out.new_empty(tokens, heads, dtype=torch.float32) if return_softmax_lse else None
        options: dict[str, Any] = {
            "seq_lens": rows.seq_lens,
            "q_indptr": rows.q_indptr,
            "max_q_len": rows.max_q_len,
            "tree_mask": self.true.expand(tokens, max_seqlen_q) if sees_later_tokens else None,
            "batch_invariant": self.batch_invariant,
        }
        if qv is None:
            options["k_scale"], options["v_scale"] = (
                x if x is None else x[0] for x in (k_descale, v_descale)
            )
            options["window"] = window_size[0] + 1 if window_size[0] >= 0 else None  # It counts earlier keys
            options |= {"soft_cap": softcap or None, "sinks": sinks}
            gqa_paged_decode_out(
                out, lse, parts[0], k_cache, v_cache, None, rows.table, softmax_scale, **options
            )
        else:
            latent, rope = parts if len(parts) == 2 else split_latent(parts[0])
            caches = v_cache[:, :, 0], k_cache[:, :, 0]
            mla_paged_decode_out(out, lse, latent, rope, *caches, None, rows.table, softmax_scale, **options)
        return out if lse is None else (out, lse.T)


def _whole_rows(table: Tensor) -> Tensor:
    """Llama 4's graphs capture one column of a wider table, and FlashAttention reads on along the row."""
    (rows, columns), (row_stride, column_stride) = table.shape, table.stride()
    room = table.untyped_storage().nbytes() // table.itemsize - table.storage_offset()
    is_cut = column_stride == 1 and columns < row_stride and rows * row_stride <= room
    return table.as_strided((rows, row_stride), (row_stride, 1)) if is_cut else table
