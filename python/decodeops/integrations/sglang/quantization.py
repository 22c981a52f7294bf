"""`--quantization decodeops` for SGLang."""

import inspect
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec

from decodeops.integrations._layers import Engine
from decodeops.integrations._quantized import NAME, NVFP4, ConfigFacts, Takeover, claim, stock_method

_NAME_WITH_FILE = f"{NAME}-with-file"


class DecodeopsConfig(ConfigFacts, QuantizationConfig):
    """An instance serves a checkpoint that is not quantised. Any other gets SGLang's config, taken over."""

    def __init__(self) -> None:
        super().__init__()
        self.get_quant_method = Takeover(self, {}, engine())  # type: ignore[method-assign]

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: dict[str, Any], user_quant: str | None) -> str | None:
        if user_quant not in CONFIGS:
            return None
        stock_name = _stock_method(hf_quant_cfg)
        return _NAME_WITH_FILE if stock_name == NVFP4 else claim(stock_name)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        stock = get_quantization_config(_stock_method(config)).from_config(config)
        stock.get_quant_method = Takeover(stock, config, engine())
        return stock

    def get_scaled_act_names(self) -> list[str]:
        return []

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, engine().experts_class):
            settings = inspect.signature(UnquantizedFusedMoEMethod).parameters  # They differ between releases
            return UnquantizedFusedMoEMethod(*(getattr(layer, name) for name in settings))
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class ConfigWithFile(DecodeopsConfig):
    """ModelOpt may keep its config in a file. SGLang insists on the file of any class that names one."""

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["hf_quant_config.json"]


CONFIGS = {NAME: DecodeopsConfig, _NAME_WITH_FILE: ConfigWithFile}


def engine() -> Engine:
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE  # Too heavy to import with every plugin

    from decodeops.integrations.sglang.experts import pack_experts, share_experts

    experts = share_experts, pack_experts, lambda _: None  # Triton is its default on Hopper
    return Engine(LinearBase, FusedMoE, *experts, _is_deterministic, _is_offloading)


def _stock_method(config: dict[str, Any]) -> str:
    return stock_method(config, QUANTIZATION_METHODS.values())


def _is_deterministic() -> bool:
    return get_exec().deterministic.enable_deterministic_inference


def _is_offloading() -> bool:
    offload = get_exec().offload
    return offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
