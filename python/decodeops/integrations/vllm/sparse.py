"""The decode rows of vLLM 0.26's sparse latent attention, and of its indexer."""

import warnings
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context

import decodeops
from decodeops.integrations._fallback import first_unsupported
from decodeops.integrations._replace import replaced
from decodeops.integrations._sparse import best_keys, unsupported_attention, unsupported_indexer

# By exact class, since a subclass may give the same tensors another meaning.
_IMPLS = ("FlashAttnMLASparseImpl", "FlashMLASparseImpl")
_INDEXER = "vllm.model_executor.models.deepseek_v2", "Indexer"


def _unsupported(config: Any, kind: str, is_known: bool) -> str | None:
    release, parallel = metadata.version("vllm"), config.parallel_config
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    features = {
        f"sparse attention in vLLM {release}": not release.startswith("0.26."),
        kind: not is_known,
        "context parallelism": ranks > 1,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,  # Decodes beside a prompt would get other bits
    }
    return first_unsupported(features)


def take_attention(layer: Any, config: Any) -> str | None:
    """Changes this layer in place, or says why not."""
    impl, name = layer.impl, layer.attn_backend.get_name()
    if reason := _unsupported(config, f"the back end {name}", type(impl).__name__ in _IMPLS):
        return reason
    is_packed, sizes = impl.kv_cache_dtype == "fp8_ds_mla", (impl.kv_lora_rank, impl.qk_rope_head_dim)
    features: dict[str, object] = {
        f"a cache of {impl.kv_cache_dtype}": not is_packed and impl.kv_cache_dtype not in ("auto", "bfloat16")
    }
    if reason := unsupported_attention(config.model_config.dtype, sizes, features):
        return reason
    from vllm.v1.attention.backends.mla import sparse_utils

    stock, longest = impl.forward_mqa, 1 + config.num_speculative_tokens

    def forward_mqa(q: Any, kv_cache: Tensor, plan: Any, layer: Any) -> tuple[Tensor, Tensor | None]:
        if plan.max_query_len > longest or not isinstance(q, tuple):
            return stock(q, kv_cache, plan, layer)
        latent, rope = q
        positions = impl.topk_indices_buffer[: len(latent)]
        slots, counts = sparse_utils.triton_convert_req_index_to_global_index(
            plan.req_id_per_token[: len(latent)],
            plan.block_table,
            positions,
            BLOCK_SIZE=plan.block_size,
            NUM_TOPK_TOKENS=positions.shape[1],
            return_valid_counts=True,
        )
        rows = kv_cache.view(torch.uint8) if is_packed else kv_cache
        return decodeops.sparse_mla_decode(latent, rope, rows, slots, impl.scale, counts=counts)

    impl.forward_mqa = forward_mqa
    return None


def take_indexer(layer: Any, config: Any) -> str | None:
    """Marks this indexer as ours, or says why not."""
    kind = type(layer)
    if reason := _unsupported(config, kind.__name__, (kind.__module__, kind.__name__) == _INDEXER):
        return reason
    features = {"an indexer in breakable CUDA graphs": envs.VLLM_USE_BREAKABLE_CUDAGRAPH}
    if reason := unsupported_indexer(layer.n_head, layer.head_dim, features):
        return reason
    _override_indexer_op()
    layer.k_cache.decodeops_top_k = layer.topk_tokens  # The op knows a layer by its cache
    return None


@cache
def _override_indexer_op() -> torch.library.Library:
    """vLLM splits its compiled graphs at this op's name. The kernel lasts as long as the library does."""
    from vllm.model_executor.layers.sparse_attn_indexer import sparse_attn_indexer as stock
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import _resolve_layer_name

    def indexer(
        x: Tensor, name: Any, keys: Tensor, q: Tensor, q_scale: Any, k: Tensor, weights: Tensor, *rest: Any
    ) -> Tensor:
        arguments = x, name, keys, q, q_scale, k, weights, *rest
        context, layer = get_forward_context(), _resolve_layer_name(name)
        top_k = getattr(context.no_compile_layers[layer], "decodeops_top_k", None)
        plan: Any = context.attn_metadata[layer] if isinstance(context.attn_metadata, dict) else None
        if top_k is None or plan is None or not plan.num_decode_tokens or plan.decode.requires_padding:
            return stock(*arguments)
        with replaced(plan, "num_decodes", 0):  # It writes all the keys, and chooses for the prompts
            positions = stock(*arguments)
        ours, table, lengths = slice(plan.num_decode_tokens), plan.decode.block_table, plan.decode.seq_lens
        positions[ours, :top_k] = best_keys(
            q[ours], weights[ours], keys, table, lengths.flatten(), top_k, as_slots=False
        )
        return positions

    library = torch.library.Library("vllm", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden
        library.impl("sparse_attn_indexer", indexer, current_platform.dispatch_key, allow_override=True)
    return library
