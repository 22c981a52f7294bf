"""Asks transformers' own rules where a checkpoint's tensors go. Any other module keeps its names."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from decodeops._dtypes import FLOATS

# The names that checkpoints give an expert's gate, up and down.
_SPELLINGS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_PROJECTIONS = {name: ours for each in _SPELLINGS for name, ours in zip(each, _SPELLINGS[0], strict=True)}
EXPERT = re.compile(r"(.*experts)\.(\d+)\.(\w+)")


def is_of_transformers(module: nn.Module) -> bool:
    if "transformers.core_model_loading" not in sys.modules:  # Which each model of release 5 imports
        return False
    from transformers import PreTrainedModel

    return isinstance(module, PreTrainedModel)


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class StoredNames:
    """Where in a model's state dict, `wanted`, the tensors of its checkpoint go."""

    def __init__(self, model: Any, rules: list[Any] | None = None) -> None:
        self.model, self.wanted = model, model.state_dict(keep_vars=True)
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._rename: Callable[[str, Any], tuple[str, str | None]] = lambda key, known: (key, None)
        if is_of_transformers(model):
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, rename_source_key

            rules = get_model_conversion_mapping(model) if rules is None else rules
            converters: list[Any] = [rule for rule in rules if isinstance(rule, WeightConverter)]
            self.renamings: list[Any] = [rule for rule in rules if not isinstance(rule, WeightConverter)]
            self.converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
            prefix = model.base_model_prefix
            self._rename = lambda key, known: rename_source_key(
                key, self.renamings, converters, prefix, known
            )
        self._weights = {f"{name}.weight": True for name in self._modules} | self.wanted

    def place(self, key: str) -> tuple[str, str | None]:
        """The model's name for a tensor and, if it must be stacked or split first, the rule's pattern."""
        target, pattern = self._rename(key, self._weights)
        if target not in self._weights and (key in self._weights or pattern is not None):
            return key, None
        return target, pattern

    def targets(self, key: str) -> list[str]:
        """All the tensors that are made from a stored one."""
        target, pattern = self.place(key)
        if pattern is None:
            return [target]
        patterns = self.converters[pattern].target_patterns
        return [target.replace(patterns[0], each) for each in patterns]

    def place_module(self, stored: str) -> str:
        return self.place(f"{stored}.weight")[0].rpartition(".")[0]

    def place_expert(self, layer: str) -> tuple[str, int, str] | None:
        """The module of stacks, the expert and the projection, if the layer is one of such a stack."""
        match = EXPERT.fullmatch(layer)
        if match is None or match[3] not in _PROJECTIONS:
            return None
        for name in (self.place_module(layer), self.place_module(match[1])):
            if f"{name}.down_proj" in self.wanted:
                return name, int(match[2]), _PROJECTIONS[match[3]]
        return None

    def spell_experts(self, stored: str) -> dict[str, str] | None:
        """The projections' names under which transformers would stack the experts of a stored module."""
        for spelling in _SPELLINGS:
            if self._rename(f"{stored}.0.{spelling[-1]}.weight", self._weights)[1] is not None:
                return dict(zip(_SPELLINGS[0], spelling, strict=True))
        return None

    def is_unwanted(self, name: str) -> bool:
        """Whether the model computes this tensor itself, or says that it has no use for it."""
        is_listed = self._lists(name, "_keys_to_ignore_on_load_unexpected")
        return name not in self.wanted and (is_listed or name in self._buffers)

    def is_optional(self, name: str) -> bool:
        return self._lists(name, "_keys_to_ignore_on_load_missing")

    def kept_in_fp32(self) -> set[str]:
        """The tensors that `from_pretrained` holds in fp32 in a 16-bit model, such as some routers'."""
        if not is_of_transformers(self.model) or self.model.dtype.itemsize != 2:
            return set()
        patterns = [each.replace("*", ".*") for each in self.model._get_dtype_plan(self.model.dtype)]
        return {
            name
            for name, own in self.wanted.items()
            if getattr(own, "dtype", None) in FLOATS
            and (own.dtype == torch.float32 or any(re.search(each, name) for each in patterns))
        }

    def _lists(self, name: str, attribute: str) -> bool:
        return any(re.search(pattern, name) for pattern in getattr(self.model, attribute, None) or ())
