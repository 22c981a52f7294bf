"""The SGLang plugin: `--decode-attention-backend decodeops` and `--quantization decodeops`."""

from typing import Any


def register() -> None:
    """The entry point, which SGLang calls in each of its processes. It only adds the two names."""
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    from decodeops.integrations.sglang.quantization import CONFIGS, NAME

    if NAME in QUANTIZATION_METHODS:
        return
    register_attention_backend(NAME)(_create_backend)
    server_args.add_attention_backend_choices([NAME])
    server_args.add_deterministic_attention_backend_choices([NAME])
    server_args.add_quantization_method_choices([NAME])
    # The first method to claim a checkpoint gets it, and ModelOpt's claims its own whatever the flag says.
    ours_first = {**CONFIGS, **QUANTIZATION_METHODS}
    QUANTIZATION_METHODS.clear()
    QUANTIZATION_METHODS.update(ours_first)


def _create_backend(runner: Any) -> Any:
    from decodeops.integrations.sglang.attention import create_backend

    return create_backend(runner)
