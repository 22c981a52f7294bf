"""`expert_layer` in the place of vLLM's experts. The routing and the shared experts stay vLLM's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from decodeops.formats import UnsupportedScheme
from decodeops.formats.schemes import Config
from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations._packed import GptOssExperts, PackedExperts
from decodeops.integrations._shared_weights import (
    EXPERT_TOKENS,
    SharedExperts,
    is_ours,
    quantization_of_experts,
    read_experts,
)
from decodeops.linear import expert_layer
from decodeops.reference.codes import Quantization
from decodeops.reference.moe import MAX_CHOICES

# The others reorder the weights.
_READABLE = ("TritonExperts", "TritonOrDeepGemmExperts", "CutlassExpertsFp8", "TritonOrCutlassExperts")
_GPT_OSS_LIMIT = 7.0  # vLLM does not read it from the config
_NO_GATE = "_no_mul"
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")  # vLLM's names are ours


def prefer_triton(layer: Any) -> None:
    """On Hopper vLLM 0.36 prefers a kernel of FlashInfer's that shuffles gates and ups. Triton's does not."""
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend

    method, sizes = layer.quant_method, layer.moe_config
    if getattr(getattr(method, "unquantized_backend", None), "name", None) != "FLASHINFER_CUTEDSL":
        return
    is_padded = sizes.intermediate_size_per_partition != sizes.intermediate_size_per_partition_unpadded
    try:
        _options(layer, _exchange(sizes) | {"a choice": sizes.moe_backend != "auto" or is_padded}, False)
    except UnsupportedScheme:  # They will not be ours
        return
    triton = select_unquantized_moe_backend(replace(sizes, moe_backend="triton"))
    method.unquantized_backend, method.experts_cls = triton


def _exchange(sizes: Any) -> dict[str, object]:
    parallel = sizes.moe_parallel_config
    return {
        "an exchange of tokens between ranks": parallel.dp_size * parallel.pcp_size * parallel.sp_size > 1
    }


def share_experts(layer: Any, quantize_x: Quantization | None, batch_invariant: bool) -> SharedExperts:
    kernel = layer.quant_method.moe_kernel
    name = type(kernel.fused_experts if kernel else layer.quant_method).__name__
    if name not in _READABLE:
        raise UnsupportedScheme(f"they are laid out for {name}, and not for --moe-backend triton")
    quantization = kernel.fused_experts.quant_config
    features = {
        "an exchange of tokens between ranks": "NoDPEP" not in type(kernel.prepare_finalize).__name__,
        "a clamp": quantization.gemm1_clamp_limit is not None,
        "a bias that the kernel is not given": layer.moe_config.has_bias and quantization.w1_bias is None,
    }
    options = _options(layer, features, batch_invariant) | quantization_of_experts(layer, quantize_x)
    read_experts(layer.w13_weight, quantization.w1_scale, quantization.w1_bias)
    read_experts(layer.w2_weight, quantization.w2_scale, quantization.w2_bias)
    is_reloaded = isinstance(kernel.apply, ExpertsApply)
    kernel.apply = ExpertsApply(kernel.apply.stock if is_reloaded else kernel.apply, kernel, options)
    return SharedExperts(options)


def pack_experts(
    layer: Any, config: Config, name: str, batch_invariant: bool
) -> PackedExperts | GptOssExperts:
    """The method keeps its class, by whose name vLLM's loader lays out the weights."""
    method, sizes = layer.quant_method, layer.moe_config
    features = _exchange(sizes) | {
        "moving 4-bit experts between ranks": sizes.moe_parallel_config.enable_eplb
    }
    packed: PackedExperts | GptOssExperts
    if type(method).__name__ == "GptOssMxfp4MoEMethod" and layer.activation.value == "swigluoai":
        features["a kernel that pads the tokens itself"] = (
            method.skip_forward_padding or method.has_unpadded_output
        )
        packed = GptOssExperts(
            _options(layer, features, batch_invariant, "silu") | {"gate_limit": _GPT_OSS_LIMIT}
        )
        vars(method).pop("experts_cls", None)  # Triton's would route the tokens itself
    else:
        features["a kernel that routes the tokens itself"] = method.is_monolithic
        features["a padded hidden size"] = sizes.hidden_dim != sizes.hidden_dim_unpadded
        options = _options(layer, features, batch_invariant)
        packed = PackedExperts.convert(config, layer, name, layer.global_num_experts, options)

    def apply(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        gate_up, down = packed.operands(layer)
        return expert_layer(x, gate_up, down, topk_weights, topk_ids, **packed.options)

    method.apply = apply
    method.get_fused_moe_quant_config = method.maybe_make_prepare_finalize = lambda *_, **__: None
    return packed


def _options(
    layer: Any, features: dict[str, object], batch_invariant: bool, activation: str = ""
) -> dict[str, Any]:
    """Those of `expert_layer`, unless the layer has one of these features or another that we lack."""
    first_expert = _first_expert(layer.expert_map)
    activation = activation or layer.activation.value.removesuffix(_NO_GATE)
    features = features | {
        "a placement that is not contiguous": first_expert is None,
        f"the activation {layer.activation.value}": activation not in _ACTIVATIONS,
        "a clamp of the gate": layer.swiglu_limit is not None,
        "a routing weight on the input": layer.apply_router_weight_on_input,
        f"a choice of {layer.top_k} experts": layer.top_k > MAX_CHOICES,
        "LoRA": layer.moe_config.is_lora_enabled,
    }
    if feature := first_used(features):
        raise UnsupportedScheme(f"{feature} is not supported")
    return {
        "first_expert": first_expert,
        "activation": activation,
        "gated": not layer.activation.value.endswith(_NO_GATE),
        "batch_invariant": batch_invariant,
    }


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
        gate_up = read_experts(w1, config.w1_scale, config.w1_bias)
        down = read_experts(w2, config.w2_scale, config.w2_bias)
        return expert_layer(hidden_states, gate_up, down, topk_weights, topk_ids, **self.options)
