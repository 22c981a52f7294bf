"""From tensors as transformers stores them to a state dict as its models take it.

Its files hold a tied matrix once, have no computed buffers, and may name or stack tensors differently from
the model. Its own rules do the renaming. Any other module's state dict is stored as it is.
"""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from decodeops._dtypes import FLOATS

State = dict[str, Any]


def _is_of_transformers(module: nn.Module) -> bool:
    if "transformers.core_model_loading" not in sys.modules:  # Which each model of release 5 imports
        return False
    from transformers import PreTrainedModel

    return isinstance(module, PreTrainedModel)


class StoredNames:
    """Where in a model's state dict, `wanted`, the tensors of its checkpoint go."""

    def __init__(self, model: Any) -> None:
        self.model, self.wanted = model, model.state_dict(keep_vars=True)
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self._rename: Callable[[str], tuple[str, str | None]] = lambda key: (key, None)
        if _is_of_transformers(model):
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, rename_source_key

            rules: list[Any] = get_model_conversion_mapping(model)
            converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
            renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
            self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
            prefix = model.base_model_prefix
            self._rename = lambda key: rename_source_key(key, renamings, converters, prefix, self.wanted)

    def place(self, key: str) -> tuple[str, str | None]:
        """The model's name for a tensor and, if it must be stacked or split first, the rule's pattern."""
        target, pattern = self._rename(key)
        if target not in self.wanted and (key in self.wanted or pattern is not None):
            return key, None
        return target, pattern

    def is_unwanted(self, name: str) -> bool:
        """Whether the model computes this tensor itself, or says that it has no use for it."""
        is_listed = self._lists(name, "_keys_to_ignore_on_load_unexpected")
        return name not in self.wanted and (is_listed or name in self._buffers)

    def is_optional(self, name: str) -> bool:
        return self._lists(name, "_keys_to_ignore_on_load_missing")

    def kept_in_fp32(self) -> set[str]:
        """The tensors that `from_pretrained` holds in fp32 in a 16-bit model, such as some routers'."""
        if not _is_of_transformers(self.model) or self.model.dtype.itemsize != 2:
            return set()
        patterns = [*(self.model._keep_in_fp32_modules_strict or ())]
        patterns += (self.model._keep_in_fp32_modules or ()) if self.model.dtype == torch.float16 else ()
        return {
            name
            for name, own in self.wanted.items()
            if getattr(own, "dtype", None) in FLOATS
            and (
                own.dtype == torch.float32
                or any(re.search(each.replace("*", ".*"), name) for each in patterns)
            )
        }

    def _lists(self, name: str, attribute: str) -> bool:
        return any(re.search(pattern, name) for pattern in getattr(self.model, attribute, None) or ())

    def convert(self, tensors: Mapping[str, Tensor | Callable[[], Tensor]]) -> State:
        """The tensors by the model's names. One that is given as a function is made when it is needed."""
        state: State = {}
        for name, tensor in self._converted(tensors):
            if state.setdefault(name, tensor) is not tensor and not _are_equal(state[name], tensor):
                raise ValueError(f"{name} must be stored once, got different values under two names")
        return state

    def _converted(self, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        converters: dict[str, Any] = {}
        for key in sorted(tensors, key=_in_numeric_order):  # In which experts are stacked
            (target, pattern), tensor = self.place(key), tensors[key]
            if pattern is None:
                yield target, tensor
                continue
            if target not in converters:
                converters[target] = copy.deepcopy(self._converters[pattern])
            converters[target].add_tensor(target, key, pattern, tensor if callable(tensor) else tensor.detach)
        for target, converter in converters.items():
            try:
                made = converter.convert(target, model=self.model, config=self.model.config)
            except Exception as error:  # transformers raises no narrower type
                raise ValueError(f"{target} cannot be put together from its stored parts: {error}") from error
            made = made[0] if isinstance(made, tuple) else made  # The first releases of 5 add a log
            yield from ((name, each[0] if isinstance(each, list) else each) for name, each in made.items())


def _in_numeric_order(key: str) -> list[str]:
    return [part.zfill(10) if part.isdigit() else part for part in key.split(".")]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or first.is_meta or first.equal(second.to(first.device))


def fill_ties(wanted: State, state: State) -> list[str]:
    """Gives `state` one parameter under all the names that share one in the model.

    Returns the names that `state` holds with other values. They must be untied, as transformers does.
    """
    groups, untied = defaultdict(list), []
    for name, parameter in wanted.items():
        if isinstance(parameter, nn.Parameter):
            groups[id(parameter)].append(name)
    for names in groups.values():
        stored = [state[name] for name in names if name in state]
        if len(names) == 1 or not stored:
            continue
        shared = nn.Parameter(stored[0], requires_grad=False)  # With `assign=True` the tie then holds
        for name in names:
            if _are_equal(stored[0], state.get(name, stored[0])):
                state[name] = shared
            else:
                untied.append(name)
    return untied


def untie(model: nn.Module, names: list[str]) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter(name)))


def accept_stored_state(model: nn.Module) -> None:
    """Lets a transformers model's `load_state_dict` take what `save_pretrained` wrote."""
    if _is_of_transformers(model) and not hasattr(model, "_computed_buffers"):
        model._computed_buffers = _compute_buffers(model)  # type: ignore[assignment]
        model.register_load_state_dict_pre_hook(_complete)


def _compute_buffers(model: nn.Module) -> State:
    """The values of the buffers that are on the meta device and in no state dict, such as RoPE's."""
    saved, buffers = model.state_dict(keep_vars=True), dict(model.named_buffers(remove_duplicate=False))
    blanks = {name: each for name, each in buffers.items() if each.is_meta and name not in saved}
    if not blanks:
        return {}
    # The model initialises a copy of itself, in which only these take memory.
    stand_ins = {id(each): each.detach().to("meta") for each in (*model.parameters(), *buffers.values())}
    stand_ins |= {
        id(each): torch.full(each.shape, torch.nan, device="cpu").to(each.dtype) for each in blanks.values()
    }
    holders = {name.rpartition(".")[0] for name in blanks}

    def initialise(module: nn.Module, name: str, owner: Any) -> None:
        owner = module if _is_of_transformers(module) else owner
        for key, child in module.named_children():
            initialise(child, f"{name}.{key}".removeprefix("."), owner)
        if name in holders or module is owner:  # Falcon-H1's model fills in those of its layers
            owner._init_weights(module)

    twin = copy.deepcopy(model, stand_ins)
    with torch.device("cpu"), torch.no_grad():
        initialise(twin, "", twin)
    # One that the model cannot compute stays on the meta device, where its use raises.
    made = {name: twin.get_buffer(name) for name in blanks}
    return {name: each for name, each in made.items() if not each.isnan().any()}


def _complete(model: Any, state_dict: State, prefix: str, *_: Any) -> None:
    """Runs before `load_state_dict` reads `state_dict`, which is its own copy."""
    names = StoredNames(model)
    own = {key.removeprefix(prefix): state_dict.pop(key) for key in [*state_dict] if key.startswith(prefix)}
    state = {key: own.pop(key) for key in [*own] if key in names.wanted}
    state = names.convert(own) | state
    untie(model, fill_ties(names.wanted, state))
    state_dict.update({prefix + name: tensor for name, tensor in state.items()})

    devices = [each.device for each in state.values() if isinstance(each, Tensor) and each.dim()]
    for name, values in model._computed_buffers.items():
        owner, _dot, attribute = name.rpartition(".")
        old = model.get_buffer(name)  # After `to_empty` it has a device, and still no values
        device = devices[0] if old.is_meta and devices else old.device
        setattr(model.get_submodule(owner), attribute, values.to(device, old.dtype, copy=True))
