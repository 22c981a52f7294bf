"""What the switch has taken of a model, and what it has left, as one entry of the engine's log."""

from collections.abc import Mapping, Sequence
from typing import Any

import decodeops
from decodeops.integrations._fallback import fallback_line
from decodeops.integrations._layers import Engine, is_linear
from decodeops.integrations._step import WHOLE_STEPS, Step, architecture

ATTENTION, INDEXERS, GATED_DELTA = "attention layers", "indexers", "gated delta layers"


def report(model: Any, engine: Engine, step: Step | str, mixers: Mapping[str, Sequence[str | None]]) -> str:
    """`step` may be the reason for having none. `mixers` has each layer's reason, or None for ours."""
    modules = list(model.modules())
    heads = dict.fromkeys(
        head for each in modules if hasattr(head := getattr(each, "lm_head", None), "weight")
    )
    linear = [each for each in modules if is_linear(each, engine) or each in heads]
    experts = [each for each in modules if isinstance(each, engine.experts_class)]
    counts = {
        **{kind: [reason is None for reason in reasons] for kind, reasons in mixers.items()},
        "linear layers": [hasattr(each, "decodeops") for each in linear],
        "layers of experts": [hasattr(each, "decodeops") for each in experts],
    }
    taken = [f"{sum(each)} of {len(each)} {kind}" for kind, each in counts.items() if each]
    left = [each.left_because for each in linear + experts if hasattr(each, "left_because")]
    left += [(kind, reason) for kind, reasons in mixers.items() for reason in reasons if reason]
    if isinstance(step, str):
        left.append((WHOLE_STEPS, step))
    else:
        fused = f", in decoder_layers up to {step.fused_tokens}" if step.fused_tokens else ""
        taken.insert(0, f"{WHOLE_STEPS} of up to {step.tokens} tokens{fused}")
    title = f"decodeops {decodeops.__version__} runs this much of {architecture(model)}:"
    return "\n  ".join([title, *taken, *dict.fromkeys(fallback_line(*each) for each in left)])
