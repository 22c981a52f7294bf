"""Our ops in the place of the wrappers' `forward`, in SGLang's `flashinfer` back end without MLA."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from decodeops.integrations._fallback import first_set_option, first_used, log_fallback
from decodeops.integrations._replace import replaced
from decodeops.integrations.sglang.cache import attend, unsupported
from decodeops.integrations.sglang.drafts import places_among_drafts
from decodeops.integrations.sglang.substitute import Declined, Forward, Query, with_kernel
from decodeops.reference.attention import MAX_TREE_TOKENS

Phase = Literal["decode", "verify", "prefill"]


def decode(backend: Any, batch_invariant: bool) -> Forward:
    return _substitute(backend, backend.forward_decode, "decode", batch_invariant)


def verify(backend: Any) -> Forward:
    return _substitute(backend, backend.forward_extend, "verify", False)


def prefill(backend: Any) -> Forward:
    if getattr(backend, "enable_mis", False):  # Its masks are in the plan, and not in the call
        log_fallback("prefill", "multi-item scoring is not supported")
        return backend.forward_extend
    return _substitute(backend, backend.forward_extend, "prefill", True)


def _substitute(backend: Any, stock: Forward, phase: Phase, batch_invariant: bool) -> Forward:
    def install(layer: Any, query: Query) -> Any:
        metadata = backend.forward_metadata
        wrappers = metadata.decode_wrappers if phase == "decode" else metadata.prefill_wrappers
        wrapper = wrappers[backend._get_wrapper_idx(layer)]
        return replaced(wrapper, "forward", Kernel(wrapper, query, phase, batch_invariant))

    return with_kernel(stock, backend.token_to_kv_pool.dtype, install)


@dataclass
class Kernel:
    """Called as a paged wrapper's `forward` is. It reads the indices and the mask of the wrapper's plan."""

    wrapper: Any
    query: Query
    phase: Phase
    batch_invariant: bool

    def __call__(
        self,
        q: Tensor,
        paged_kv_cache: tuple[Tensor, Tensor],
        *,
        sm_scale: float,
        causal: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        **others: Any,
    ) -> Tensor:
        (q,), (keys, values) = self.query.claim(q), paged_kv_cache
        out, kv_indptr = q.new_empty(q.shape), self.wrapper._paged_kv_indptr_buf
        extends, is_prefill = self.phase != "decode", self.phase == "prefill"
        requests, q_len = len(kv_indptr) - 1, self.wrapper._max_q_len if extends else 1
        mask = self.wrapper._custom_mask_buf if extends else None
        unknown = first_set_option(others, ())
        features = {
            f"the option {unknown}": unknown,
            "a prompt with a mask": is_prefill and mask is not None,
            f"a tree of more than {MAX_TREE_TOKENS} drafts": mask is not None and q_len > MAX_TREE_TOKENS,
            "a batch whose requests differ in their number of tokens": not is_prefill
            and len(q) != q_len * requests,
            "attention that is not causal": extends and mask is None and not causal,
            "a tree of drafts in a sliding window": mask is not None and window_left >= 0,
        }
        if feature := first_used(features) or unsupported(q, keys, values, out):
            raise Declined(feature)

        options: dict[str, Any] = {
            "soft_cap": logits_soft_cap or None,
            "batch_invariant": self.batch_invariant,
        }
        options["window"] = window_left + 1 if window_left >= 0 else None
        if extends:
            options |= {"q_indptr": self.wrapper._qo_indptr_buf, "max_q_len": q_len}
        if mask is not None:  # Packed, lowest bit first, and each request's starts on a byte
            bits = places_among_drafts(
                8 * self.wrapper._mask_indptr_buf.long(), kv_indptr.diff() - q_len, q_len
            )
            options["tree_mask"] = (mask[(bits >> 3).clamp_(0, len(mask) - 1)] >> (bits & 7) & 1).bool()
        indices = kv_indptr, self.wrapper._paged_kv_indices_buf
        attend(
            out,
            None,
            q,
            keys,
            values,
            indices,
            sm_scale,
            k_scale or 1,
            v_scale or 1,
            has_mla=False,
            **options,
        )
        return out
