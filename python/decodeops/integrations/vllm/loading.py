"""Two changes to vLLM's loaders, which have no hook for either."""

import copy
from functools import cache
from typing import Any

from decodeops.integrations._layers import may_be_packed
from decodeops.integrations._quantized import NAME


@cache
def check_for_missing_weights() -> None:
    """vLLM checks only a model that names no quantisation, so it is shown a 16-bit checkpoint as one."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    stock = DefaultModelLoader.load_weights

    def load_weights(self: Any, model: Any, model_config: Any) -> None:
        if model_config.quantization == NAME and model_config.model_arch_config.quantization_config is None:
            model_config = copy.copy(model_config)
            model_config.quantization = None
        stock(self, model, model_config)

    DefaultModelLoader.load_weights = load_weights


@cache
def reload_packed_layers_layerwise() -> None:
    """vLLM 0.36 would load new weights over the checkpoint's tensors, which 4-bit layers no longer hold."""
    from vllm.model_executor.model_loader import reload

    if (direct := getattr(reload, "direct", None)) is None:
        return
    stock = direct._module_refusal

    def refusal(model: Any) -> str | None:
        return "4-bit layers on decodeops" if any(map(may_be_packed, model.modules())) else stock(model)

    direct._module_refusal = refusal
