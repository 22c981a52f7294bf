"""Whole decode steps in vLLM.

vLLM compiles a model's inner module once, for all batch sizes, and captures its full CUDA graphs around the
outer one. So the choice is made in the outer one: at each capture, or at each step where there is no graph.
"""

import math
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import get_forward_context

from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._step import WHOLE_STEPS, Batch, Step, refuse
from decodeops.integrations.vllm.attention import DecodeopsImpl

_CAPTURING_DRAFTERS = ("eagle3", "dflash", "dspark", "extract_hidden_states")


def take_steps(model: Any, config: Any) -> Step:
    """Or UnsupportedStep."""
    parallel, compilation = config.parallel_config, config.compilation_config
    drafter = getattr(config.speculative_config, "method", None)
    outputs = getattr(config, "aux_output_config", config.model_config)  # The first since 0.36
    refuse(
        {
            "a model on several GPUs": parallel.world_size * parallel.data_parallel_size > 1,
            "LoRA": config.lora_config is not None,
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            "a KV connector": getattr(config.kv_transfer_config, "kv_connector", None),
            "capturing hidden states": drafter in _CAPTURING_DRAFTERS,
            "returning the routed experts": outputs.enable_return_routed_experts,
            "a server with only piecewise graphs": compilation.cudagraph_mode == CUDAGraphMode.PIECEWISE,
            "compiling the outer model": compilation.mode == CompilationMode.STOCK_TORCH_COMPILE,
        }
    )
    step = Step(model, "vllm", config.model_config.max_model_len)
    layers = [block.attention for block in step.blocks]
    refuse({"attention other than plain attention on decodeops": not all(map(_is_plain, layers))})
    refuse({"a window in only some layers": len({layer.impl.window for layer in layers}) > 1})

    if not hasattr(step.rotation, "cos_sin_cache"):
        _tabulate(step.rotation, step.norm.weight, step.max_length)

    # The compiled model is left mostly with prefill, where vLLM fuses its norms with its FP8 quantisers.
    for layer in (each for block in step.blocks for each in block.products if each is not block.experts):
        if vars(layer.quant_method).pop("apply", None):
            vars(layer).pop("requires_unquantized_input", None)
    stock = model.forward

    @wraps(stock)
    def forward(
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **others: Any,
    ) -> Any:
        if others or torch.compiler.is_compiling() or (batch := _decode_batch(step, positions)) is None:
            return stock(input_ids, positions, intermediate_tensors, inputs_embeds, **others)
        return step.run(input_ids, inputs_embeds, batch)

    model.forward = forward
    return step


def _tabulate(rotation: Any, like: Tensor, positions: int) -> None:
    """transformers computes the angles in each step. As a buffer, their table outlasts a sleep."""
    cos, sin = rotation(like, torch.arange(positions, device=like.device)[None])
    halves = [each[0].chunk(2, dim=1)[0] for each in (cos, sin)]
    rotation.register_buffer("cos_sin_cache", torch.cat(halves, dim=1), persistent=False)


def _is_plain(layer: Any) -> bool:
    impl = layer.impl
    return (
        type(layer).__name__ == "Attention"
        and isinstance(impl, DecodeopsImpl)
        and layer.attn_type == "decoder"
        and math.isclose(impl.scale, impl.head_size**-0.5)
        and not (impl.logits_soft_cap or impl.kv_sharing_target_layer_name)
        and impl.sinks is impl.alibi_slopes is None
        and not getattr(layer, "calculate_kv_scales", False)
    )


def _decode_batch(step: Step, positions: Tensor) -> Batch | None:
    context, tokens = get_forward_context(), len(positions)
    # A piecewise graph is replayed for any kind of batch. The profiling run has no metadata.
    is_piecewise = context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
    if is_piecewise or not isinstance(context.attn_metadata, dict):
        return None
    layers = [block.attention for block in step.blocks]
    name = layers[0].layer_name
    metadata, slots = context.attn_metadata[name], context.slot_mapping.get(name)
    rows = metadata.ours
    if rows is None or rows.tokens != tokens or metadata.rest is not None or slots is None:
        return None
    if not step.takes(tokens) or any(context.attn_metadata[x.layer_name] is not metadata for x in layers):
        return None
    if getattr(step.backbone, "aux_hidden_state_layers", ()):
        log_fallback(WHOLE_STEPS, "capturing hidden states is not supported")
        return None
    caches = [layer.impl.cache_of(layer, layer.kv_cache) for layer in layers]
    return Batch(positions, slots[:tokens], rows, caches, layers[0].impl.window)
