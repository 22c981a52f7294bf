"""A check that vLLM's loader would skip under `--quantization decodeops`. vLLM has no hook for it."""

import copy
from functools import cache
from typing import Any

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
