"""Two checks that vLLM's loaders would skip under `--quantization decodeops`. vLLM has no hook for either."""

import copy
from functools import cache
from typing import Any

from decodeops.integrations._quantized import NAME, PackedMethod


@cache
def guard_loaders() -> None:
    _check_for_missing_weights()
    _refuse_to_reload_packed_layers()


def _check_for_missing_weights() -> None:
    """vLLM checks only a model that names no quantisation, so it is shown a 16-bit checkpoint as one."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    stock = DefaultModelLoader.load_weights

    def load_weights(self: Any, model: Any, model_config: Any) -> None:
        if model_config.quantization == NAME and model_config.model_arch_config.quantization_config is None:
            model_config = copy.copy(model_config)
            model_config.quantization = None
        stock(self, model, model_config)

    DefaultModelLoader.load_weights = load_weights


def _refuse_to_reload_packed_layers() -> None:
    """A layerwise reload starts by taking each module's tensors away, and its first module is the model."""
    from vllm.model_executor.model_loader.reload import layerwise

    stock = layerwise.restore_layer_on_meta

    def restore_layer_on_meta(layer: Any, info: Any) -> None:
        for module in layer.modules():
            if isinstance(method := getattr(module, "quant_method", None), PackedMethod):
                method.process_weights_after_loading(module)  # It refuses, while the model is still whole
        stock(layer, info)

    layerwise.restore_layer_on_meta = restore_layer_on_meta
