"""`--quantization decodeops` for vLLM."""

from typing import Any

from vllm import envs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from decodeops.integrations._quantized import CONFIG_FILES, NAME, Takeover, claim, stock_method


class DecodeopsConfig(QuantizationConfig):
    """Never instantiated: it gives vLLM its own config for the checkpoint, with the linear layers ours."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return claim(_stock_method(hf_quant_cfg, hf_config)) if user_quant == NAME else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return CONFIG_FILES

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from vllm.model_executor.layers.linear import LinearBase  # Too heavy to import with every plugin

        stock = get_quantization_config(_stock_method(config)).from_config(config)
        stock.get_quant_method = Takeover(stock, config, LinearBase, _is_deterministic, _is_offloading)
        return stock


def _stock_method(config: dict[str, Any], hf_config: Any = None) -> str:
    return stock_method(config, map(get_quantization_config, QUANTIZATION_METHODS), hf_config=hf_config)


def _is_deterministic() -> bool:
    return envs.VLLM_BATCH_INVARIANT


def _is_offloading() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    if (config := get_current_vllm_config_or_none()) is None:
        return False
    offload = config.offload_config
    return offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
