"""Which of SGLang's attention back ends get our kernels, and for which of their calls.

The back end still writes the cache and decides which keys a query sees. Only its last step changes: the call
of its kernel, whose arguments say all that is to be computed. So what a layer's attributes mean stays the
back end's business, and a call with any argument that we do not know stays with its kernel.
"""

from typing import Any

from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations.sglang import flash_attention, flashinfer, triton
from decodeops.integrations.sglang.cache import CACHE_DTYPES
from decodeops.integrations.sglang.substitute import Forward

# By exact class, since a subclass may give the same tensors another meaning.
_BACKENDS = {
    "FlashAttentionBackend": flash_attention,
    "FlashInferAttnBackend": flashinfer,
    "TritonAttnBackend": triton,
}
_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "SWAKVPool", "HybridLinearKVPool")


def decoding_part(backend: Any) -> Any:
    is_pair = type(backend).__name__ == "HybridAttnBackend"  # One for prefill, one for decode
    return backend.decode_backend if is_pair else backend


def take_over(runner: Any, backend: Any) -> str | None:
    """Changes this instance in place, so SGLang's checks of its class hold as before. Or says why not."""
    kind, pool = type(backend).__name__, type(runner.token_to_kv_pool).__name__
    features = {
        f"the back end {kind}": kind not in _BACKENDS,
        f"the cache {pool}": pool not in _POOLS,
        f"a cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype not in CACHE_DTYPES,
        "decode context parallelism": get_parallel().attn_dcp_size > 1,
    }
    if feature := first_used(features):
        return f"{feature} is not supported"
    batch_invariant = get_exec().deterministic.enable_deterministic_inference
    backend.forward_decode = _BACKENDS[kind].decode(backend, batch_invariant)
    if batch_invariant:  # A token then has the same bits whether it is decoded or is part of a prompt
        _extend_with(backend, _BACKENDS[kind].prefill(backend), ForwardMode.EXTEND, ForwardMode.MIXED)
    if get_spec().speculative_num_draft_tokens:
        _take_verification(backend, batch_invariant)
    return None


def _take_verification(backend: Any, batch_invariant: bool) -> None:
    reasons = {
        "it needs --speculative-attention-mode decode": get_spec().speculative_attention_mode != "decode",
        "deterministic inference is not supported": batch_invariant,
        "it has a split kernel of its own for chains": getattr(backend, "use_verify_splitkv", False),
    }
    if reason := first_used(reasons):
        log_fallback("the verification of drafts", reason)
    else:
        _extend_with(backend, _BACKENDS[type(backend).__name__].verify(backend), ForwardMode.TARGET_VERIFY)


def _extend_with(backend: Any, ours: Forward, *modes: ForwardMode) -> None:
    stock = backend.forward_extend

    def forward_extend(
        q: Any, k: Any, v: Any, layer: Any, forward_batch: Any, *rest: Any, **options: Any
    ) -> Any:
        forward = ours if forward_batch.forward_mode in modes else stock
        return forward(q, k, v, layer, forward_batch, *rest, **options)

    backend.forward_extend = forward_extend
