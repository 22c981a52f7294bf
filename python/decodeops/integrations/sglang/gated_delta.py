"""`gated_delta_decode` in the place of the decode step of SGLang's `GDNAttnBackend`."""

from typing import Any

import torch
from torch import Tensor

import decodeops
from decodeops.integrations._gated_delta import unsupported


def take_over(runner: Any, backend: Any, layers: list[Any]) -> str | None:
    """Changes a hybrid model's linear back end in place, or says why not."""
    if (kind := type(backend).__name__) != "GDNAttnBackend":
        return f"the back end {kind} is not supported"
    if hasattr(backend, "state_layer_cache"):  # Since 1.0 the models hand it their projections unsplit
        return "this release's GDNAttnBackend is not supported"
    for layer in layers:
        cache = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
        features = {
            "a decode kernel other than Triton's": not backend.kernel_dispatcher.supports_packed_decode,
            "data-parallel attention": runner.server_args.enable_dp_attention,  # Its padding has tokens
            "ReplaySSM": cache.replayssm_d is not None,
        }
        sizes, dtypes = (layer.head_v_dim, layer.head_k_dim), (cache.conv[0].dtype, cache.temporal.dtype)
        if reason := unsupported(layer.conv_weights, layer.activation, sizes, *dtypes, features):
            return reason

    @torch.compiler.disable
    def forward_decode(
        layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        cache, metadata = (
            backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id),
            backend.forward_metadata,
        )
        conv_state, state, slots = cache.conv[0], cache.temporal, metadata.mamba_cache_indices
        # A graph's padding has no tokens by `q_indptr`, so its rows are not written.
        out = mixed_qkv.new_zeros(len(mixed_qkv), layer.num_v_heads, layer.head_v_dim)
        decodeops.gated_delta_decode(
            out,
            state,
            conv_state,
            mixed_qkv,
            layer.conv_weights,
            a,
            b,
            layer.A_log,
            layer.dt_bias,
            conv_bias=layer.bias,
            slots=slots,
            q_indptr=metadata.query_start_loc,
        )
        backend._track_mamba_state_decode(forward_batch, conv_state, state, slots, layer.layer_id)
        return out[None]

    backend.forward_decode = forward_decode
    return None
