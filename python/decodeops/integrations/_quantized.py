"""`--quantization decodeops`, in the same way for vLLM and SGLang."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from decodeops.formats.schemes import Config
from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._layers import Engine, take_over_layer

NAME = "decodeops"
NVFP4 = "modelopt_fp4"
_READABLE = ("gptq", "awq", "compressed-tensors", NVFP4)  # Each is a part of the engines' names for it


def stock_method(config: Config, config_classes: Iterable[Any], **model: Any) -> str:
    """The name of the quantisation method that the engine would choose if no flag named one."""
    config = {"quant_method": NVFP4, **config}
    claims = (each.override_quantization_method(config, None, **model) for each in config_classes)
    return next(filter(None, claims), config["quant_method"])


def claim(stock_name: str) -> str:
    """The method to load a checkpoint with: ours, unless none of its layers could be."""
    if stock_name == "fp8" or any(family in stock_name for family in _READABLE):
        return NAME
    log_fallback("the weights", f"{stock_name} checkpoints are not supported")
    return stock_name


class ConfigFacts:
    """What both engines ask of a quantisation config's class."""

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80


@dataclass
class Takeover:
    """Stands in for `get_quant_method` on one instance of an engine's config, and is pickled with it.

    The config keeps its class and its name, by which the engine treats experts and the KV cache.
    """

    stock: Any
    config: Config
    engine: Engine

    def __call__(self, layer: Any, prefix: str) -> Any:
        method = type(self.stock).get_quant_method(self.stock, layer, prefix)
        take_over_layer(layer, method, prefix, self.config, self.stock, self.engine)
        return method
