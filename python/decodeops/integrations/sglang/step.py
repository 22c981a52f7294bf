"""Whole decode steps in SGLang, on the page table of its `fa3` back end."""

import math
from functools import wraps
from importlib import metadata
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, get_spec
from torch import Tensor

from decodeops._dtypes import FP8S
from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._replace import replaced
from decodeops.integrations._rows import Cache, Rows
from decodeops.integrations._step import WHOLE_STEPS, Batch, Step, refuse
from decodeops.integrations.sglang.attention import decoding_part

# These act between or inside the layers, or change which layers run.
_OPTIONS = (
    "enable_torch_compile",
    "enable_two_batch_overlap",
    "enable_pdmux",
    "enable_dp_attention",
    "enable_hisparse",
    "enable_return_routed_experts",
    "expert_distribution_recorder_mode",
    "ep_num_redundant_experts",
    "torchao_config",
)


def take_steps(runner: Any, backend: Any, is_attention_ours: bool) -> Step:
    """Or UnsupportedStep."""
    release = metadata.version("sglang")  # 1.0 keeps its options and its page tables elsewhere
    refuse({f"SGLang {release}": not release.startswith("0.")})
    model, arguments, decoder = runner.model, runner.server_args, decoding_part(backend)
    pool, kind = runner.token_to_kv_pool, type(decoder).__name__
    refuse(
        {
            "a model on several GPUs": get_parallel().tp_size * arguments.pp_size > 1,
            "LoRA": get_lora().enable_lora,
            "deterministic inference": get_exec().deterministic.enable_deterministic_inference,
            "speculative decoding": get_spec().speculative_algorithm,
            **{f"--{name.replace('_', '-')}": getattr(arguments, name, None) for name in _OPTIONS},
            "--init-expert-location": getattr(arguments, "init_expert_location", "trivial") != "trivial",
            "attention that is the engine's": not is_attention_ours,
            f"the back end {kind}": kind != "FlashAttentionBackend" or decoder.fa_impl_ver != 3,
        }
    )
    step = Step(model, "sglang", runner.model_config.context_len)
    refuse(
        {
            "a cache of another layout": type(pool).__name__ != "MHATokenToKVPool"
            or pool.kv_cache_layout != "nhd",
            "attention other than plain attention": not all(
                _is_plain(each.attention) for each in step.blocks
            ),
        }
    )
    stock = model.forward

    @wraps(stock)
    def forward(input_ids: Tensor, positions: Tensor, forward_batch: Any, *rest: Any, **options: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or rest
            or not _is_taken(step, backend, forward_batch, len(positions))
        ):
            return stock(input_ids, positions, forward_batch, *rest, **options)
        plan = decoder.forward_metadata
        rows = Rows(len(positions), plan.page_table, plan.cache_seqlens_int32, None, 1)
        caches = [_cache(decoder, block.attention) for block in step.blocks]
        batch = Batch(positions, forward_batch.out_cache_loc, rows, caches)
        hidden_states = step.run(input_ids, options.get("input_embeds"), batch)
        with replaced(step.backbone, "forward", lambda *_, **__: hidden_states):  # The rest stays the model's
            return stock(input_ids, positions, forward_batch, **options)

    model.forward = forward
    return step


def _is_plain(layer: Any) -> bool:
    return (
        math.isclose(layer.scaling, layer.head_dim**-0.5)
        and layer.attn_type.value == "decoder"
        and layer.sliding_window_size == -1
        and not (layer.logit_cap or layer.is_cross_attention or layer.use_irope)
    )


def _is_taken(step: Step, backend: Any, batch: Any, tokens: int) -> bool:
    if batch.forward_mode != ForwardMode.DECODE or batch.spec_info is not None:
        return False
    if getattr(step.backbone, "layers_to_capture", None):
        log_fallback(WHOLE_STEPS, "capturing hidden states is not supported")
        return False
    return get_attn_backend() is backend and step.takes(tokens)


def _cache(backend: Any, layer: Any) -> Cache:
    k, v = (
        x.unflatten(0, (-1, backend.page_size))
        for x in backend.token_to_kv_pool.get_kv_buffer(layer.layer_id)
    )
    return Cache(k, v, layer.k_scale, layer.v_scale) if k.dtype in FP8S else Cache(k, v)
