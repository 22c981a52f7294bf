"""vLLM has one name for a plugin's back end, and we have two back ends."""

from typing import Any, ClassVar

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig

from decodeops.integrations._fallback import log_fallback
from decodeops.integrations.vllm.attention import DecodeopsBackend
from decodeops.integrations.vllm.mla import MlaBackend


class Selector(DecodeopsBackend):
    """vLLM has this validate a kind of layer, and then gives those layers the class that it names."""

    _chosen: ClassVar[tuple[str, str]] = DecodeopsBackend.full_cls_name()

    @classmethod
    def validate_configuration(cls, device_capability: Any, **layer: Any) -> list[str]:
        ours = MlaBackend if layer["use_mla"] else DecodeopsBackend
        if reasons := ours.validate_configuration(device_capability=device_capability, **layer):
            log_fallback("attention", ", ".join(reasons))
            config = get_current_vllm_config()  # vLLM does not pass on the heads, which its choice depends on
            heads = config.model_config.get_num_attention_heads(config.parallel_config)
            path = current_platform.get_attn_backend_cls(None, AttentionSelectorConfig(**layer), heads)
            module, _, name = path.rpartition(".")
            cls._chosen = module, name
        else:
            cls._chosen = ours.full_cls_name()
        return []

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen
