"""Puts a quantised checkpoint into a model. Each stored tensor finds a place, and each parameter a value."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.formats.schemes import refuse_unsupported
from decodeops.formats.spare import is_spare
from decodeops.linear._stored_names import StoredNames, some
from decodeops.linear._stored_state import State, fill_ties, read_state, replace, untie
from decodeops.linear.placement import check_tensor
from decodeops.linear.swap import linear_layers


def load_linears(
    model: nn.Module,
    config: Mapping[str, Any] | None,
    tensors: Mapping[str, Tensor],
    *,
    batch_invariant: bool = False,
) -> dict[str, Tensor]:
    """Replaces each linear layer and each stack of experts that a checkpoint has quantised, in place.

    Args:
        model: Its layers have the checkpoint's names, or those that transformers gives them. New layers go
            to the old ones' device, or stay on that of the tensors if it is the meta device.
        config: The checkpoint's `quantization_config`. Layers that decodeops has saved need none.
        tensors: All of the checkpoint's tensors, from every shard.
        batch_invariant: For the new layers.

    Returns:
        All the rest of the model's tensors, by its own names, for `load_state_dict(rest, strict=False)`.

    Raises:
        ValueError: A tensor has no place in the model, or a parameter no tensor. The model is as it was.
    """
    linears, names = linear_layers(model), StoredNames(model)
    refuse_unsupported(config)
    new, state = read_state(names, config, tensors, batch_invariant)
    by_linear = {linears[name]: layer for name, layer in new.items() if name in linears}
    for name, linear in linears.items():  # A layer may have several names
        if linear in by_linear and f"{name}.weight" not in state:
            new.setdefault(name, by_linear[linear])
    wanted = {name: each for name, each in names.wanted.items() if name.rpartition(".")[0] not in new}
    in_fp32 = names.kept_in_fp32() & wanted.keys()
    state |= {name: state[name].float() for name in in_fp32 & state.keys() if state[name].dtype in FLOATS}
    untied = fill_ties(wanted, state)
    rest = _checked(names, wanted, state)

    for name in in_fp32:  # Or `load_state_dict` would round them
        wanted[name].data = wanted[name].data.float()
    untie(model, untied)
    replace(model, new)
    return rest


def _checked(names: StoredNames, wanted: State, state: State) -> dict[str, Tensor]:
    """The wanted tensors. `load_state_dict(strict=False)` would pass over a surplus, a gap or a cast."""
    surplus = [
        name
        for name, tensor in state.items()
        if name not in wanted and not names.is_unwanted(name) and not is_spare(name, tensor)
    ]
    if surplus:
        raise ValueError(
            f"the model has no place for {some(surplus)} of the checkpoint: build the model that it is for, "
            "or take out of `tensors` what you mean to drop"
        )
    missing = [
        name
        for name, own in wanted.items()
        if name not in state and isinstance(own, Tensor) and not names.is_optional(name)
    ]
    if missing:
        raise ValueError(
            f"the checkpoint lacks {some(missing)} of the model: give `tensors` every shard, "
            "and the model's own values of what you mean to keep"
        )
    rest = {name: tensor for name, tensor in state.items() if name in wanted}
    for name, tensor in rest.items():
        if isinstance(wanted[name], Tensor):
            check_tensor(name, tensor, wanted[name])
    return rest
