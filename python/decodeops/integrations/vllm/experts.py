"""`expert_layer` in the place of vLLM's Triton experts. The routing and the shared experts stay vLLM's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decodeops.formats import UnsupportedScheme
from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations._shared_weights import (
    EXPERT_TOKENS,
    is_ours,
    quantization_of_experts,
    read_experts,
)
from decodeops.linear import ExpertWeights, expert_layer
from decodeops.reference.codes import Quantization
from decodeops.reference.moe import MAX_CHOICES

_READABLE = ("TritonExperts", "TritonOrDeepGemmExperts")  # The others reorder the weights
_NO_GATE = "_no_mul"
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")  # vLLM's names are ours


def share_experts(layer: Any, quantize_x: Quantization | None, batch_invariant: bool) -> None:
    kernel = layer.quant_method.moe_kernel
    name = type(kernel.fused_experts if kernel else layer.quant_method).__name__
    if name not in _READABLE:
        raise UnsupportedScheme(f"they are laid out for {name}, and not for --moe-backend triton")
    quantization, first_expert = kernel.fused_experts.quant_config, _first_expert(layer.expert_map)
    activation = layer.activation.value.removesuffix(_NO_GATE)
    features = {
        "an exchange of tokens between ranks": "NoDPEP" not in type(kernel.prepare_finalize).__name__,
        "a placement that is not contiguous": first_expert is None,
        f"the activation {layer.activation.value}": activation not in _ACTIVATIONS,
        "a clamp": layer.swiglu_limit is not None or quantization.gemm1_clamp_limit is not None,
        "a bias that the kernel is not given": layer.moe_config.has_bias and quantization.w1_bias is None,
        "a routing weight on the input": layer.apply_router_weight_on_input,
        f"a choice of {layer.top_k} experts": layer.top_k > MAX_CHOICES,
        "LoRA": layer.moe_config.is_lora_enabled,
    }
    if feature := first_used(features):
        raise UnsupportedScheme(f"{feature} is not supported")
    read_experts(layer.w13_weight, quantization.w1_scale, quantization.w1_bias)
    read_experts(layer.w2_weight, quantization.w2_scale, quantization.w2_bias)
    if not isinstance(kernel.apply, ExpertsApply):  # It may be, when weights are loaded again
        options = {
            "first_expert": first_expert,
            "activation": activation,
            "gated": not layer.activation.value.endswith(_NO_GATE),
            "quantize_x": quantization_of_experts(layer.w13_weight, quantize_x),
            "batch_invariant": batch_invariant,
        }
        kernel.apply = ExpertsApply(kernel.apply, kernel, options)


def _first_expert(local_ids: Tensor | None) -> int | None:
    """None unless a rank's experts are a range of the model's."""
    if local_ids is None:
        return 0
    (own,) = torch.where(local_ids >= 0)
    return int(own[0]) if torch.equal(local_ids[own].long(), own - own[0]) else None


@dataclass
class ExpertsApply:
    """Stands in for `apply` on a layer's `FusedMoEKernel`, which vLLM calls from inside an op of its own."""

    stock: Callable[..., Tensor]
    kernel: Any
    options: dict[str, Any]  # Of `expert_layer`

    def __call__(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *settings: Any,
        **named_settings: Any,
    ) -> Tensor:
        experts = self.kernel.fused_experts
        has_hook = getattr(experts, "post_gemm2_hook", None) is not None  # Since 0.36, and set after loading
        if has_hook:
            log_fallback("the experts", "the model combines their outputs itself")
        if has_hook or not is_ours(len(hidden_states), EXPERT_TOKENS, self.options["batch_invariant"]):
            return self.stock(hidden_states, w1, w2, topk_weights, topk_ids, *settings, **named_settings)
        config = experts.quant_config
        gate_up = ExpertWeights(w1, config.w1_scale, bias=config.w1_bias)
        down = ExpertWeights(w2, config.w2_scale, bias=config.w2_bias)
        return expert_layer(hidden_states, gate_up, down, topk_weights, topk_ids, **self.options)
