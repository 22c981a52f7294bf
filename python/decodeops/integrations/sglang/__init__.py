"""The SGLang plugin: `DECODEOPS=1`, `--decode-attention-backend decodeops`, `--quantization decodeops`."""

from decodeops.integrations._switch import is_switched_on


def register() -> None:
    """The entry point, which SGLang calls in each of its processes. By itself it changes nothing."""
    from sglang.srt import server_args
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    from decodeops.integrations.sglang.flag import add_attention_flag
    from decodeops.integrations.sglang.quantization import CONFIGS, NAME

    if NAME in QUANTIZATION_METHODS:
        return
    add_attention_flag()
    server_args.add_quantization_method_choices([NAME])
    # The first method to claim a checkpoint gets it, and ModelOpt's claims its own whatever the flag says.
    ours_first = {**CONFIGS, **QUANTIZATION_METHODS}
    QUANTIZATION_METHODS.clear()
    QUANTIZATION_METHODS.update(ours_first)
    if is_switched_on():
        from decodeops.integrations.sglang.switch import switch_on

        switch_on()


def install() -> None:
    """Registers and applies the hooks. SGLang would only log one that does not fit, but this raises."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    register()
    HookRegistry.apply_hooks()
    if missing := set(HookRegistry._hooks) - HookRegistry._patched:
        raise RuntimeError(f"this release of SGLang has no {', '.join(sorted(missing))}")
