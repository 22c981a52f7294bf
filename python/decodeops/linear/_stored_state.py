"""Loads what transformers has stored into a model that is already built, which it cannot do itself.

Its files hold a tied matrix once, have no computed buffers, and may name or stack tensors differently from
the model. Its own rules do the renaming and the stacking.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from decodeops.formats.schemes import Config
from decodeops.linear._stored_names import StoredNames, is_of_transformers
from decodeops.linear.placement import plan, quantised_layers

State = dict[str, Any]


def read_state(
    names: StoredNames, config: Config | None, tensors: Mapping[str, Tensor], batch_invariant: bool
) -> tuple[dict[str, nn.Module], State]:
    """The new modules and the other tensors, by the model's names. The model stays as it is."""
    replacements, homeless = plan(names, config, tensors, batch_invariant)
    if homeless:
        raise ValueError(
            f"{homeless[0]} must be an nn.Linear of the model, as the checkpoint has quantised it, "
            "got no module of that name"
        )
    taken = {key for each in replacements.values() for key in each.keys}
    new: dict[str, nn.Module] = {}
    state: State = {}
    for name, tensor in _converted(names, {key: each for key, each in tensors.items() if key not in taken}):
        if state.setdefault(name, tensor) is not tensor and not _are_equal(state[name], tensor):
            raise ValueError(f"{name} must be stored once, got different values under two names")
    for name, (keys, build, parameters) in replacements.items():
        beside = [names.wanted[f"{name}.{key}"] for key in parameters]
        beside = beside or [*names.model.get_submodule(name.rpartition(".")[0]).parameters()]
        own = {key: tensors[key] if beside[0].is_meta else tensors[key].to(beside[0].device) for key in keys}
        if isinstance(made := build(own), Tensor):
            state[f"{name}.weight"] = made
        else:
            new[name] = made
    return new, state


def replace(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    _accept_stored_state(model)
    for name, layer in layers.items():
        model.set_submodule(name, layer.train(model.get_submodule(name).training))


def _converted(names: StoredNames, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    converters: dict[str, Any] = {}
    for key in sorted(tensors, key=_in_numeric_order):  # In which experts are stacked
        (target, pattern), tensor = names.place(key), tensors[key]
        if pattern is None:
            yield target, tensor
            continue
        if target not in converters:
            converters[target] = copy.deepcopy(names.converters[pattern])
        converters[target].add_tensor(target, key, pattern, tensor.detach)
    for target, converter in converters.items():
        try:
            made = converter.convert(target, model=names.model, config=names.model.config)
        except Exception as error:  # transformers raises no narrower type
            raise ValueError(f"{target} cannot be put together from its stored parts: {error}") from error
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


def _accept_stored_state(model: nn.Module) -> None:
    """Lets a transformers model's `load_state_dict` take what `save_pretrained` wrote."""
    if is_of_transformers(model) and not hasattr(model, "_computed_buffers"):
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
        owner = module if is_of_transformers(module) else owner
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
    # A layer's own state dict is copied into it, as ever. One in the stored form takes its place.
    in_stored_form = quantised_layers(own, names.wanted)
    keys = [key for key in own if key in names.wanted and key.rpartition(".")[0] not in in_stored_form]
    state = {key: own.pop(key) for key in keys}
    new, converted = read_state(names, None, own, batch_invariant=False)
    replace(model, new)
    for name, module in new.items():
        state |= module.state_dict(prefix=f"{name}.")
    state = converted | state
    untie(model, fill_ties(model.state_dict(keep_vars=True), state))
    state_dict.update({prefix + name: tensor for name, tensor in state.items()})

    devices = [each.device for each in state.values() if isinstance(each, Tensor) and each.dim()]
    for name, values in model._computed_buffers.items():
        owner, _dot, attribute = name.rpartition(".")
        old = model.get_buffer(name)  # After `to_empty` it has a device, and still no values
        device = devices[0] if old.is_meta and devices else old.device
        setattr(model.get_submodule(owner), attribute, values.to(device, old.dtype, copy=True))
