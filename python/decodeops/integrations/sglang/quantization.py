"""`--quantization decodeops` for SGLang."""

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.runtime_context import get_exec

from decodeops.integrations._quantized import CONFIG_FILES, NAME, Takeover, claim, stock_method


class DecodeopsConfig(QuantizationConfig):
    """Never instantiated: it gives SGLang its own config for the checkpoint, with the linear layers ours."""

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: dict[str, Any], user_quant: str | None) -> str | None:
        return claim(_stock_method(hf_quant_cfg)) if user_quant == NAME else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return CONFIG_FILES

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        stock = get_quantization_config(_stock_method(config)).from_config(config)
        stock.get_quant_method = Takeover(stock, config, LinearBase, _is_deterministic, _is_offloading)
        return stock


def _stock_method(config: dict[str, Any]) -> str:
    return stock_method(config, QUANTIZATION_METHODS.values())


def _is_deterministic() -> bool:
    return get_exec().deterministic.enable_deterministic_inference


def _is_offloading() -> bool:
    offload = get_exec().offload
    return offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
