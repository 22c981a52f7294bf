"""`DECODEOPS=1` in SGLang, which goes on choosing its back ends and methods by their own names."""

import logging
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from decodeops.integrations._layers import share_float, share_floats, take_over_model
from decodeops.integrations._report import ATTENTION, GATED_DELTA, report
from decodeops.integrations._shared_weights import FloatApply
from decodeops.integrations._step import Step, UnsupportedStep
from decodeops.integrations.sglang.flag import BACKEND_BUILT
from decodeops.integrations.sglang.quantization import engine

_logger = logging.getLogger("sglang.decodeops")
MODEL_MADE = "sglang.srt.model_loader.loader._initialize_model"
# With these, SGLang computes logits in another way.
_HEAD_OPTIONS = ("use_fp32_lm_head", "use_fp32_lm_head_output", "rl_on_policy_target")


def switch_on() -> None:
    HookRegistry.register(MODEL_MADE, _take_layers, HookType.AFTER)
    HookRegistry.register(BACKEND_BUILT, _finish, HookType.AFTER)


def _take_layers(model: Any, model_config: Any, load_config: Any, quant_config: Any = None, **_: Any) -> None:
    if model_config.is_generation and not model_config.is_draft_model:
        config = {} if quant_config is None else model_config._parse_quant_hf_config() or {}
        take_over_model(model, config, quant_config, engine())
        for block in model.modules():
            if type(block).__name__ == "GptOssSparseMoeBlock":
                block.experts.gpt_oss_routing = block.topk.topk_config


def _finish(backend: Any, runner: Any, full_attn_backend: Any) -> None:
    """By now the model has its weights, its adapters and its cache, and no graph has been captured."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
    from sglang.srt.runtime_context import get_parallel

    from decodeops.integrations.sglang import gated_delta
    from decodeops.integrations.sglang.attention import decoding_part, take_over
    from decodeops.integrations.sglang.step import take_steps

    if runner.is_draft_worker or not runner.model_config.is_generation:
        return
    model, reason = runner.model, take_over(runner, decoding_part(full_attn_backend))
    layers = [layer for layer in model.modules() if isinstance(layer, RadixAttention)]
    mixers = {ATTENTION: [reason] * len({layer.layer_id for layer in layers})}  # A latent layer has two
    if linear := [layer for layer in model.modules() if isinstance(layer, RadixLinearAttention)]:
        linear_backend = getattr(backend, "linear_attn_backend", backend)
        mixers[GATED_DELTA] = [gated_delta.take_over(runner, linear_backend, linear)] * len(linear)
    if hasattr(runner, "decodeops"):  # Overlapped batches have several back ends
        return
    share_floats(model, engine())
    for name, module in model.named_modules():
        if hasattr(module, "logits_processor") and hasattr(getattr(module, "lm_head", None), "quant_method"):
            _take_head(module.lm_head, f"{name}.lm_head".lstrip("."), module.logits_processor)
    step: Step | str
    try:
        step = take_steps(runner, full_attn_backend, reason is None)
    except UnsupportedStep as error:
        step = str(error)
    runner.decodeops = step
    if get_parallel().tp_rank == 0:
        _logger.info("%s", report(model, engine(), step, mixers))


def _take_head(head: Any, name: str, processor: Any) -> None:
    """SGLang multiplies by a 16-bit head itself, without the head's method."""
    if any(getattr(processor, option, None) for option in _HEAD_OPTIONS) or hasattr(head, "apply_lora"):
        head.left_because = name, "fp32 logits, LoRA and on-policy training are not supported"
        return
    if not hasattr(head, "decodeops"):
        share_float(head, name, engine())
    if not isinstance(ours := getattr(head, "decodeops", None), FloatApply):
        return
    stock = processor._compute_lm_head

    def compute(hidden_states: Tensor, lm_head: Any, *rest: Any, **options: Any) -> Tensor:
        if lm_head is head and ours.takes(head, hidden_states):
            return ours.multiply(head, hidden_states, None)
        return stock(hidden_states, lm_head, *rest, **options)

    processor._compute_lm_head = compute
