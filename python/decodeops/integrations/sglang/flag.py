"""`--decode-attention-backend decodeops`, which SGLang's own rules never see.

They choose a model's back end, page size and sparse attention by whether any back end is named. So the name
is taken out of the arguments before they are resolved, and a mark travels with them to the workers instead.
"""

from typing import Any, NoReturn

from sglang.srt import server_args
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._quantized import NAME
from decodeops.integrations._switch import is_switched_on

_MARK = "_decodeops_attention"
# SGLang passes each back end that it has built to this, for the parts that a hybrid model adds.
BACKEND_BUILT = "sglang.srt.layers.attention.attention_registry.attn_backend_wrapper"


def add_attention_flag() -> None:
    server_args.add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_refuse)
    resolve = "resolve_once" if hasattr(server_args.ServerArgs, "resolve_once") else "__post_init__"  # 0.5
    HookRegistry.register(f"sglang.srt.server_args.ServerArgs.{resolve}", _hide_name, HookType.BEFORE)
    HookRegistry.register(BACKEND_BUILT, _take_over_if_marked, HookType.BEFORE)


def _hide_name(arguments: Any) -> None:
    for field in ("decode_attention_backend", "attention_backend"):
        if getattr(arguments, field) == NAME:
            setattr(arguments, field, None)
            setattr(arguments, _MARK, True)


def _take_over_if_marked(runner: Any, full_attn_backend: Any) -> None:
    if getattr(runner.server_args, _MARK, False) and not runner.is_draft_worker and not is_switched_on():
        from decodeops.integrations.sglang.attention import decoding_part, take_over

        if reason := take_over(runner, decoding_part(full_attn_backend)):
            log_fallback("attention", reason)


def _refuse(runner: Any) -> NoReturn:
    raise ValueError(
        f"{NAME} runs inside the back end that SGLang chooses, so name it only as "
        "--decode-attention-backend. In Python, call sglang.srt.plugins.load_plugins() before ServerArgs()"
    )
