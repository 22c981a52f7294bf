"""`expert_layer` in the place of SGLang's experts. The routing and the dispatch stay SGLang's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatcher
from sglang.srt.layers.moe.topk import TopKOutputFormat
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.runtime_context import get_exec, get_lora

from decodeops.formats import UnsupportedScheme
from decodeops.formats.schemes import Config
from decodeops.integrations._fallback import first_set_option, first_used, log_fallback
from decodeops.integrations._packed import GptOssExperts, PackedExperts
from decodeops.integrations._shared_weights import (
    EXPERT_TOKENS,
    SharedExperts,
    is_ours,
    quantization_of_experts,
    read_experts,
)
from decodeops.linear import ExpertWeights, expert_layer
from decodeops.reference.codes import Quantization
from decodeops.reference.moe import MAX_CHOICES

# Settings that we follow, or that say nothing of the result. Only clamped activations interleave.
_SIZES = ("num_", "hidden_size", "intermediate_size", "top_k", "params_dtype", "layer")
_CHOICES = (
    "activation",
    "is_gated",
    "routed_scaling",
    "routing_method",
    "runner_backend",
    "inplace",
    "gate_up",
)
_TENSORS = ("w13_weight", "w2_weight", "w13_scale", "w2_scale", "b13", "b2", "block_shape", "use_fp8_w8a8")
_FP8_SCHEMES = (
    "per_channel_quant",
    "a13_scale",
    "a2_scale",
)  # The scales' shapes and `quantize_x` tell these
_ACTIVATIONS = ("silu", "gelu", "relu2")  # SGLang's names are ours


def share_experts(layer: Any, quantize_x: Quantization | None, batch_invariant: bool) -> SharedExperts:
    owner = getattr(layer, "scheme", None) or layer.quant_method  # compressed-tensors has schemes
    runner = getattr(owner, "runner", None)
    if runner is None or not runner.runner_backend.is_triton():
        raise UnsupportedScheme("they are not laid out for --moe-runner-backend triton")
    features = {"an exchange of tokens between ranks": runner.fused_func is None}
    options = _options(runner.config, features, batch_invariant) | quantization_of_experts(layer, quantize_x)
    shared = SharedExperts(options)
    shared.operands(layer)  # It raises for a format that we lack
    is_reloaded = isinstance(runner.fused_func, FusedExperts)
    runner.fused_func = FusedExperts(runner.fused_func.stock if is_reloaded else runner.fused_func, options)
    return shared


def pack_experts(
    layer: Any, config: Config, name: str, batch_invariant: bool
) -> PackedExperts | GptOssExperts:
    """The method keeps its class, by whose name SGLang's loader lays out the weights."""
    method, backend, settings = layer.quant_method, get_moe_runner_backend(), get_exec().moe
    is_gpt_oss = type(method).__name__ == "Mxfp4MoEMethod" and hasattr(layer, "gpt_oss_routing")
    runners = "auto", "triton", "triton_kernel" if is_gpt_oss else "marlin"
    features = {
        "an exchange of tokens between ranks": type(layer.dispatcher) is not StandardDispatcher,
        f"--moe-runner-backend {backend.value}": backend.value not in runners,
        "moving 4-bit experts between ranks": settings.enable_eplb or settings.ep_num_redundant_experts,
        "a method that runs some experts elsewhere": "Wrapper" in type(method).__name__,
        "a layout with the ups first": getattr(method, "load_up_proj_weight_first", False),
        "a router that applies the scaling factor": layer.should_fuse_routed_scaling_factor_in_topk,
    }
    packed: PackedExperts | GptOssExperts
    if is_gpt_oss:
        packed = _gpt_oss_experts(layer, features, batch_invariant)
    else:
        options = _options(layer.moe_runner_config, features, batch_invariant)
        packed = PackedExperts.convert(config, layer, name, layer.num_experts, options)

    def apply(layer: Any, dispatch_output: Any) -> Any:
        return _run(dispatch_output, packed.operands(layer), layer.moe_runner_config, packed.options)

    method.apply = apply
    return packed


def _gpt_oss_experts(layer: Any, features: dict[str, Any], batch_invariant: bool) -> GptOssExperts:
    config = layer.moe_runner_config
    is_published = (config.activation, config.gemm1_alpha, config.gate_up_interleaved) == (
        "silu",
        1.702,
        True,
    )
    features["a gate other than gpt-oss's"] = not is_published
    features["a padded hidden size"] = layer.w2_weight.shape[1] != config.hidden_size
    options = _options(replace(config, gemm1_alpha=None, gemm1_clamp_limit=None), features, batch_invariant)
    layer.gpt_oss_routing.output_format = TopKOutputFormat.STANDARD  # Ids and weights, whatever the runner
    return GptOssExperts(options | {"gate_limit": config.gemm1_clamp_limit})


def _options(config: Any, features: dict[str, Any], batch_invariant: bool) -> dict[str, Any]:
    """Those of `expert_layer`, unless the layer has one of these features or another that we lack."""
    unknown = first_set_option(vars(config), _SIZES + _CHOICES)
    features = features | {
        f"the activation {config.activation}": config.activation not in _ACTIVATIONS,
        f"the option {unknown}": unknown,
        f"a choice of {config.top_k} experts": config.top_k > MAX_CHOICES,
        "LoRA": get_lora().enable_lora,
    }
    if feature := first_used(features):
        raise UnsupportedScheme(f"{feature} is not supported")
    return {"gated": config.is_gated, "activation": config.activation, "batch_invariant": batch_invariant}


def _run(tokens: Any, projections: Sequence[ExpertWeights], config: Any, options: dict[str, Any]) -> Any:
    weights, ids, *_ = tokens.topk_output  # The ids are the rank's own, or -1
    if config.routed_scaling_factor not in (None, 1):
        weights = weights * config.routed_scaling_factor
    gate_up, down = projections
    return StandardCombineInput(expert_layer(tokens.hidden_states, gate_up, down, weights, ids, **options))


@dataclass
class FusedExperts:
    """Called as SGLang's `fused_experts_none_to_triton` is, which gets the calls that we do not take."""

    stock: Callable[..., Any]
    options: dict[str, Any]  # Of `expert_layer`

    def __call__(self, dispatch_output: Any, quant_info: Any, runner_config: Any) -> Any:
        is_taken = is_ours(len(dispatch_output.hidden_states), EXPERT_TOKENS, self.options["batch_invariant"])
        if not is_taken or not (projections := _read(dispatch_output, quant_info)):
            return self.stock(dispatch_output, quant_info, runner_config)
        return _run(dispatch_output, projections, runner_config, self.options)


def _read(tokens: Any, info: Any) -> tuple[ExpertWeights, ExpertWeights] | None:
    try:
        # With context parallelism, the 16-bit rows beside the quantised ones are never written.
        if tokens.hidden_states_pre_quant is not None or tokens.hidden_states_scale is not None:
            raise UnsupportedScheme("the model quantises their inputs itself")
        gate_up = read_experts(info.w13_weight, info.w13_scale, info.b13)
        down = read_experts(info.w2_weight, info.w2_scale, info.b2)
        if name := first_set_option(vars(info), _TENSORS + _FP8_SCHEMES):
            raise UnsupportedScheme(f"the option {name} is not supported")
    except UnsupportedScheme as reason:
        log_fallback("the experts", reason)
        return None
    return gate_up, down
