"""`--quantization decodeops` for vLLM."""

from typing import Any

from vllm import envs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from decodeops.integrations._layers import Engine
from decodeops.integrations._packed import PackedMethod
from decodeops.integrations._quantized import NAME, ConfigFacts, Takeover, claim, stock_method
from decodeops.integrations.vllm.experts import pack_experts, prefer_triton, share_experts
from decodeops.integrations.vllm.loading import check_for_missing_weights, reload_packed_layers_layerwise

QuantizeMethodBase.register(PackedMethod)  # A reload processes the weights of no other methods


class GuardedTakeover(Takeover):
    def __call__(self, layer: Any, prefix: str) -> Any:
        check_for_missing_weights()  # Here, so that it happens in each worker, and only under the flag
        reload_packed_layers_layerwise()
        return super().__call__(layer, prefix)


class DecodeopsConfig(ConfigFacts, QuantizationConfig):
    """An instance serves a checkpoint that is not quantised. Any other gets vLLM's own config, taken over."""

    def __init__(self) -> None:
        super().__init__()
        self.get_quant_method = GuardedTakeover(self, {}, engine())  # type: ignore[method-assign]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return claim(_stock_method(hf_quant_cfg, hf_config)) if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        stock = get_quantization_config(_stock_method(config)).from_config(config)
        stock.get_quant_method = GuardedTakeover(stock, config, engine())
        return stock

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        if isinstance(layer, RoutedExperts):
            return UnquantizedFusedMoEMethod(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def engine() -> Engine:
    from vllm.model_executor.layers.fused_moe import RoutedExperts  # Too heavy to import with every plugin
    from vllm.model_executor.layers.linear import LinearBase

    experts = share_experts, pack_experts, prefer_triton
    return Engine(LinearBase, RoutedExperts, *experts, _is_deterministic, _is_offloading)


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
