"""The SGLang plugin: `--decode-attention-backend decodeops` and `--quantization decodeops`."""


def register() -> None:
    """The entry point, which SGLang calls in each of its processes. Without the flags it changes nothing."""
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
