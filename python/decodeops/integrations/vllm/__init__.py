"""The vLLM plugin: `--attention-backend CUSTOM` and `--quantization decodeops`."""

from decodeops.integrations._fallback import log_fallback

_BACKEND = f"{__name__}.selector.Selector"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. It only adds the two names."""
    try:
        _add_names()
    except (ImportError, AttributeError, TypeError) as error:  # It would stop vLLM, whatever the flags
        log_fallback("everything", f"the plugin does not fit this release of vLLM ({error!r})")


def _add_names() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from decodeops.integrations.vllm.quantization import NAME, DecodeopsConfig

    register_quantization_config(NAME)(DecodeopsConfig)
    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, _BACKEND)
    elif custom.get_path() != _BACKEND:
        log_fallback("attention", f"another plugin has registered {custom.get_path()} as CUSTOM")
