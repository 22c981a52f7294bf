"""What a family of models says of its attention. transformers does not pass that on to a back end."""

import sys
from functools import cache

import torch
from transformers import PreTrainedModel


@torch.compiler.assume_constant_result
def richest_backend(defined_in: str, config: str) -> str:
    """The stock back end that ours may stand in for.

    Args:
        defined_in: The module of a config's or a layer's class.
        config: The name of the config's class, which tells apart the parts of a multimodal model.

    Returns:
        "sdpa". "flash", whose masks must be eager attention's. "eager", where the family's own function may
        compute anything. Or "unknown".
    """
    return _look_up(defined_in, config)


@cache
def _look_up(defined_in: str, config: str) -> str:
    module = defined_in.replace(".configuration_", ".modeling_")
    names = vars(sys.modules[module]) if module in sys.modules else {}
    classes = [each for each in names.values() if isinstance(each, type) and each.__module__ == module]
    models = [each for each in classes if issubclass(each, PreTrainedModel)]
    models = [each for each in models if getattr(each.config_class, "__name__", "") == config] or models
    if not models:
        return "unknown"
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        return "eager"
    if all(each._supports_sdpa for each in models):
        return "sdpa"
    return "flash" if all(each._supports_sdpa or each._supports_flash_attn for each in models) else "eager"
