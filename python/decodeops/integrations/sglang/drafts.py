"""The verification of drafts, which SGLang's `triton` back end hands to its prefill kernel.

That call's indices stop at the prefix, and the drafts' keys come apart. So our ops run over each, and merge.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodeops import merge_state_out
from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations.sglang.cache import attend, unsupported
from decodeops.reference.attention import MAX_TREE_TOKENS


@dataclass
class DraftKernel:
    """Called as SGLang's `extend_attention_fwd` is, which gets the calls that we cannot take."""

    stock: Callable[..., None]
    has_mla: bool

    def __call__(
        self,
        q_extend: Tensor,
        k_extend: Tensor,
        v_extend: Tensor,
        o_extend: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        custom_mask: Tensor | None,
        is_causal: bool,
        mask_indptr: Tensor | None,
        max_len_extend: int,
        k_scale: float,
        v_scale: float,
        sm_scale: float,
        **options: Any,
    ) -> None:
        q, out, drafts = q_extend, o_extend, max_len_extend
        if feature := self._unsupported(q, k_extend, k_buffer, v_buffer, out, qo_indptr, drafts, **options):
            log_fallback("the verification of drafts", f"{feature} is not supported")
            tensors = q, k_extend, v_extend, out, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices
            masks = custom_mask, is_causal, mask_indptr
            self.stock(*tensors, *masks, drafts, k_scale, v_scale, sm_scale, **options)
            return

        kv_indptr = kv_indptr[: len(qo_indptr)]
        draft_indices = torch.arange(len(q), device=q.device)
        prefix_mask = q.new_ones((len(q), drafts), dtype=torch.bool)
        draft_mask = None if is_causal else prefix_mask
        if custom_mask is not None and mask_indptr is not None:
            places = places_among_drafts(mask_indptr, kv_indptr.diff(), drafts)
            # The mask may end before the requests that pad a batch.
            draft_mask = custom_mask[places.clamp_(max=len(custom_mask) - 1)].bool()

        shared: dict[str, Any] = {"has_mla": self.has_mla, "q_indptr": qo_indptr, "max_q_len": drafts}
        shared["soft_cap"] = options.get("logit_cap") or None
        draft_out = torch.empty_like(out)
        lse, draft_lse = q.new_empty((2, *q.shape[:2]), dtype=torch.float32)
        prefix = k_buffer, v_buffer, (kv_indptr, kv_indices), sm_scale, k_scale, v_scale
        attend(out, lse, q, *prefix, tree_mask=prefix_mask, sinks=options.get("sinks"), **shared)
        own = k_extend, v_extend, (qo_indptr, draft_indices), sm_scale
        attend(draft_out, draft_lse, q, *own, tree_mask=draft_mask, **shared)
        merge_state_out(out, None, out, lse, draft_out, draft_lse)

    def _unsupported(
        self,
        q: Tensor,
        k: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        out: Tensor,
        qo_indptr: Tensor,
        drafts: int,
        sliding_window_size: int = -1,
        skip_prefix_custom_mask: bool = True,
        **others: Any,
    ) -> str | None:
        features: dict[str, object] = {
            f"a batch with more than {MAX_TREE_TOKENS} tokens a request": drafts > MAX_TREE_TOKENS,
            "a batch whose drafts differ in length": len(q) != drafts * (len(qo_indptr) - 1),
            "a sliding window": sliding_window_size > 0,
            "a mask over the prefix": not skip_prefix_custom_mask,
            "a draft whose keys are unlike the cache's": k.shape != (len(q), *k_buffer.shape[1:])
            or k.dtype != q.dtype,
        }
        return first_used(features) or unsupported(q, k_buffer, v_buffer, out, self.has_mla, **others)


def places_among_drafts(starts: Tensor, prefixes: Tensor, drafts: int) -> Tensor:
    """Where [tokens, drafts] lie in SGLang's flat mask, in which a request has [drafts, prefix + drafts]."""
    prefixes, steps = prefixes.view(-1, 1, 1), torch.arange(drafts, device=starts.device)
    places = starts[: len(prefixes), None, None] + steps[:, None] * (prefixes + drafts) + prefixes + steps
    return places.flatten(0, 1)
