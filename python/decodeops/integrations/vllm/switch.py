"""`DECODEOPS=1` in vLLM, which goes on choosing its back ends and methods by their own names."""

import logging
from functools import cache, wraps
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import current_platform
from vllm.v1.attention import selector

import decodeops
from decodeops.formats.schemes import Config
from decodeops.integrations._layers import share_float, share_floats, take_over_model
from decodeops.integrations._quantized import Takeover
from decodeops.integrations._replace import replaced
from decodeops.integrations._report import ATTENTION, GATED_DELTA, INDEXERS, report
from decodeops.integrations._step import Step, UnsupportedStep
from decodeops.integrations._switch import SWITCH
from decodeops.integrations.vllm import sparse
from decodeops.integrations.vllm.loading import reload_packed_layers_layerwise
from decodeops.integrations.vllm.quantization import engine
from decodeops.integrations.vllm.scheduling import keep_unwritten_blocks_apart

_logger = logging.getLogger("vllm.decodeops")
_DENSE_MLA = ("FLASH_ATTN_MLA", "FLASHMLA", "TRITON_MLA")


@cache
def switch_on() -> None:
    # vLLM keys its cache of compiled models by the variables that it knows, and hands those to Ray's workers.
    envs.environment_variables[SWITCH] = lambda: decodeops.__version__
    keep_unwritten_blocks_apart()
    reload_packed_layers_layerwise()
    choose, make = selector._cached_get_attn_backend, base_loader.initialize_model
    process = base_loader.process_weights_after_loading

    @wraps(choose)
    def choose_backend(backend: Any, attn_selector_config: Any, **options: Any) -> type:
        return _extended(choose(backend, attn_selector_config, **options), attn_selector_config)

    @wraps(make)
    def make_model(*, vllm_config: Any, model_config: Any, **options: Any) -> Any:
        """Quantised layers are taken over as they are made, since a model may plan by what they accept."""
        stock = vllm_config.quant_config
        if stock is None or not _decodes(model_config):
            return make(vllm_config=vllm_config, model_config=model_config, **options)
        with replaced(stock, "get_quant_method", Takeover(stock, _quantization(model_config), engine())):
            return make(vllm_config=vllm_config, model_config=model_config, **options)

    @wraps(process)
    def process_weights(model: Any, model_config: Any, *rest: Any, **options: Any) -> None:
        if not _decodes(model_config):
            return process(model, model_config, *rest, **options)
        config = get_current_vllm_config()
        take_over_model(model, _quantization(model_config), config.quant_config, engine())
        process(model, model_config, *rest, **options)
        _finish(model, config)

    selector._cached_get_attn_backend = choose_backend
    base_loader.initialize_model, base_loader.process_weights_after_loading = make_model, process_weights


def _decodes(model_config: Any) -> bool:
    """Not a draft model, or one that only embeds or classifies."""
    return model_config.runner_type == "generate"


def _quantization(model_config: Any) -> Config:
    return model_config.model_arch_config.quantization_config or {}


def _extended(stock: Any, layer: Any) -> type:
    """Our back end, for a kind of layer to which vLLM has given one that ours extends."""
    from decodeops.integrations.vllm.attention import DecodeopsBackend
    from decodeops.integrations.vllm.mla import MlaBackend

    config = get_current_vllm_config()
    ours = MlaBackend if stock.get_name() in _DENSE_MLA else DecodeopsBackend
    if (
        (ours is DecodeopsBackend and stock is not DecodeopsBackend.__base__)
        or layer.attn_type != "decoder"
        or config.model_config.runner_type == "pooling"
        or config.parallel_config.decode_context_parallel_size > 1
        or getattr(config.speculative_config, "enable_adaptive_verification", False)  # Since 0.36
        or ours.validate_configuration(
            device_capability=current_platform.get_device_capability(), **layer._asdict()
        )
    ):
        return stock
    return _renamed(ours, stock)


@cache
def _renamed(ours: type, stock: Any) -> type:
    """NIXL's handshake, for one, compares these with those of a stock server."""
    facts = {
        name: staticmethod(getattr(stock, name)) for name in ("get_name", "get_supported_kernel_block_sizes")
    }
    return type(f"Decodeops{stock.__name__}", (ours,), facts | {"__module__": __name__})


def _finish(model: Any, config: Any) -> None:
    from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

    from decodeops.integrations.vllm import gated_delta
    from decodeops.integrations.vllm.step import take_steps

    share_floats(model, engine())
    for name, module in model.named_modules():
        if hasattr(head := getattr(module, "lm_head", None), "quant_method"):
            share_float(head, f"{name}.lm_head".lstrip("."), engine())
    step: Step | str
    try:
        step = take_steps(model, config)
    except UnsupportedStep as reason:
        step = str(reason)
    modules = list(model.modules())
    mixers = {
        ATTENTION: [_take_attention(x, config) for x in modules if isinstance(x, Attention | MLAAttention)],
        INDEXERS: [sparse.take_indexer(x, config) for x in modules if hasattr(x, "indexer_op")],
        GATED_DELTA: [gated_delta.take_over(x) for x in modules if isinstance(x, GatedDeltaNetAttention)],
    }
    if config.parallel_config.rank == 0:
        _logger.info("%s", report(model, engine(), step, mixers))


def _take_attention(layer: Any, config: Any) -> str | None:
    """A dense layer got our back end as it was made, or not at all."""
    if layer.attn_backend.is_sparse():
        return sparse.take_attention(layer, config)
    if type(layer.impl).__module__.startswith("decodeops."):
        return None
    return f"the back end {layer.attn_backend.get_name()} is not supported for this kind of layer"
