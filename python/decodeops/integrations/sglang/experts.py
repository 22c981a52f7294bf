"""`expert_layer` in the place of SGLang's Triton experts. The routing and the dispatch stay SGLang's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.runtime_context import get_lora

from decodeops.formats import UnsupportedScheme
from decodeops.integrations._fallback import first_set_option, first_used, log_fallback
from decodeops.integrations._shared_weights import (
    EXPERT_TOKENS,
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
_ACTIVATIONS = ("silu", "gelu", "relu2")  # SGLang's names are ours


def share_experts(layer: Any, quantize_x: Quantization | None, batch_invariant: bool) -> None:
    owner = getattr(layer, "scheme", None) or layer.quant_method  # compressed-tensors has schemes
    runner = getattr(owner, "runner", None)
    if runner is None or not runner.runner_backend.is_triton():
        raise UnsupportedScheme("they are not laid out for --moe-runner-backend triton")
    config = runner.config
    unknown = first_set_option(vars(config), _SIZES + _CHOICES)
    features = {
        "an exchange of tokens between ranks": runner.fused_func is None,
        f"the activation {config.activation}": config.activation not in _ACTIVATIONS,
        f"the option {unknown}": unknown,
        f"a choice of {config.top_k} experts": config.top_k > MAX_CHOICES,
        "LoRA": get_lora().enable_lora,
    }
    if feature := first_used(features):
        raise UnsupportedScheme(f"{feature} is not supported")
    if not isinstance(runner.fused_func, FusedExperts):  # It is, when weights are loaded again
        runner.fused_func = FusedExperts(runner.fused_func, quantize_x, batch_invariant)


@dataclass
class FusedExperts:
    """Called as SGLang's `fused_experts_none_to_triton` is, which gets the calls that we do not take."""

    stock: Callable[..., Any]
    quantize_x: Quantization | None
    batch_invariant: bool

    def __call__(self, dispatch_output: Any, quant_info: Any, runner_config: Any) -> Any:
        x = dispatch_output.hidden_states
        is_taken = is_ours(len(x), EXPERT_TOKENS, self.batch_invariant)
        if not is_taken or not (projections := _read(dispatch_output, quant_info)):
            return self.stock(dispatch_output, quant_info, runner_config)
        weights, ids, *_ = dispatch_output.topk_output  # The ids are the rank's own, or -1
        if runner_config.routed_scaling_factor not in (None, 1):
            weights = weights * runner_config.routed_scaling_factor
        out = expert_layer(
            x,
            *projections,
            weights,
            ids,
            gated=runner_config.is_gated,
            activation=runner_config.activation,
            quantize_x=quantization_of_experts(quant_info.w13_weight, self.quantize_x),
            batch_invariant=self.batch_invariant,
        )
        return StandardCombineInput(out)


def _read(tokens: Any, info: Any) -> tuple[ExpertWeights, ExpertWeights] | None:
    try:
        # With context parallelism, the 16-bit rows beside the quantised ones are never written.
        if tokens.hidden_states_pre_quant is not None or tokens.hidden_states_scale is not None:
            raise UnsupportedScheme("the model quantises their inputs itself")
        gate_up = read_experts(info.w13_weight, info.w13_scale, info.b13)
        down = read_experts(info.w2_weight, info.w2_scale, info.b2)
        if name := first_set_option(vars(info), _TENSORS):
            raise UnsupportedScheme(f"the option {name} is not supported")
    except UnsupportedScheme as reason:
        log_fallback("the experts", reason)
        return None
    return gate_up, down
