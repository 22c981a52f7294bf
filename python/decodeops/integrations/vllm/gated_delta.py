"""`gated_delta_decode` for the batches of vLLM's gated delta layers that hold no prompt."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import decodeops
from decodeops.integrations._gated_delta import unsupported

_MOST_TOKENS = 8  # Of a request. More may not fit the shared memory of smaller cards


def take_over(layer: Any) -> str | None:
    """Changes this layer in place, or says why not."""
    if (kind := type(layer).__name__) != "QwenGatedDeltaNetAttention":
        return f"{kind} is not supported"
    features = {
        "batch invariance": envs.VLLM_BATCH_INVARIANT,  # Decodes beside a prompt would get other bits
        f"a chain of {layer.num_spec} drafts": layer.num_spec >= _MOST_TOKENS,
        "a scale on beta": getattr(layer, "beta_scale", 1) != 1,  # These two since 0.36
        "ReplaySSM": getattr(layer, "use_replayssm", False),
    }
    conv_state_dtype, state_dtype, *_ = layer.get_state_dtype()
    sizes = layer.head_v_dim, layer.head_k_dim
    if reason := unsupported(
        layer.conv1d.weight, layer.activation, sizes, conv_state_dtype, state_dtype, features
    ):
        return reason
    stock = layer._forward_core

    def forward_core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        metadata = get_forward_context().attn_metadata
        requests = _requests(metadata.get(layer.prefix)) if isinstance(metadata, dict) else None
        if requests is None:
            return stock(mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out)
        conv_state, state, *_ = layer.kv_cache
        decodeops.gated_delta_decode(
            core_attn_out,
            state,
            conv_state if is_conv_state_dim_first() else conv_state.mT,
            mixed_qkv,
            layer.conv1d.weight[:, 0],
            a,
            b,
            layer.A_log,
            layer.dt_bias,
            conv_bias=layer.conv1d.bias,
            null_slot=NULL_BLOCK_ID,
            **requests,
        )

    layer._forward_core = forward_core
    return None


def _requests(metadata: Any) -> dict[str, Any] | None:
    """A graph's padding has no tokens by `q_indptr`, so its rows are not written."""
    if (
        metadata is None
        or metadata.num_prefills
        or bool(metadata.num_decodes) == bool(metadata.num_spec_decodes)
    ):
        return None
    if metadata.num_decodes:
        return {
            "slots": metadata.non_spec_state_indices_tensor,
            "q_indptr": metadata.non_spec_query_start_loc,
        }
    return {
        "slots": metadata.spec_state_indices_tensor,
        "q_indptr": metadata.spec_query_start_loc,
        "accepted": metadata.num_accepted_tokens,
    }
