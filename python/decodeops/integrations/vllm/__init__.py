"""The vLLM plugin: `DECODEOPS=1`, or `--attention-backend CUSTOM` and `--quantization decodeops`."""

from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._switch import is_switched_on

_BACKEND = f"{__name__}.selector.Selector"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. By itself it only adds two names."""
    try:
        install()
    except (ImportError, AttributeError, TypeError) as error:  # It would stop vLLM, whatever the flags
        log_fallback("everything", f"the plugin does not fit this release of vLLM ({error!r})")


def install() -> None:
    """`register`, but it raises where the plugin does not fit."""
    _add_names()
    if is_switched_on():
        from decodeops.integrations.vllm.switch import switch_on

        switch_on()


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
