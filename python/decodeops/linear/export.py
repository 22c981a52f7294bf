"""A transformers model with our layers, as the tensors and config of a compressed-tensors checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from decodeops.formats import compressed
from decodeops.linear._stored_names import EXPERT, StoredNames
from decodeops.linear.modules import Matrix, PackedLinear
from decodeops.linear.placement import ScaledActivation
from decodeops.linear.routed import PackedExperts


def export(
    model: Any, state: Mapping[str, Tensor] | None, original_names: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the settings of config.json that go with them.

    Args:
        model: The quantised layers are always its own.
        state: Its state dict, by default.
        original_names: Names and splits tensors as the model's first checkpoint did, which engines expect.
    """
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    def as_stored(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(model, tensors) if original_names else tensors

    modules = dict(_packed_modules(model))
    prefixes = tuple(f"{name}." for name in modules)
    state = model.state_dict() if state is None else state
    tensors = {key: tensor for key, tensor in state.items() if not key.startswith(prefixes)}
    tensors = as_stored(remove_tied_weights_from_state_dict(tensors, model))
    ignore = ignored(model, modules, tensors)

    names, aliases = StoredNames(model), {}
    layers: dict[str, Matrix] = {}
    for name, module in modules.items():
        if isinstance(module, PackedLinear):
            stored = aliases[name] = _stored_name(names, name, as_stored)
            layers[stored] = module._as_matrix()
        else:
            layers |= _stored_experts(names, name, module, as_stored)
    layouts = compressed.choose_layouts({name: each.packed for name, each in layers.items()})
    linears = {*aliases.values()}
    for name, (packed, bias, quantize_x, input_scale) in layers.items():
        layouts[name] = layouts[name]._replace(quantize_x=quantize_x)
        if quantize_x == "tensor" and input_scale is not None:
            tensors[f"{name}.input_scale"] = input_scale.to("cpu", copy=True)
        if name not in linears:
            compressed.check_stacked_experts(name, layouts[name])
        tensors |= compressed.to_tensors(name, packed, layouts[name])
        tensors |= {} if bias is None else {f"{name}.bias": bias.detach().clone()}

    layouts |= {name: layouts[stored] for name, stored in aliases.items()}  # transformers goes by its own
    has_experts = any(map(EXPERT.fullmatch, layers))
    settings = {"quantization_config": compressed.describe(layouts, ignore, has_experts)}
    is_untied = isinstance(model.get_output_embeddings(), PackedLinear)
    return tensors, settings | ({"tie_word_embeddings": False} if is_untied else {})


def ignored(model: nn.Module, quantised: Collection[str], floats: Mapping[str, Tensor]) -> set[str]:
    """What a reader might take for a quantised layer, by the model's names and by the stored ones.

    An engine also has linear layers for routers and for experts, which are not so in transformers.
    """
    own = {name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)}
    stored = {key.removesuffix(".weight") for key, each in floats.items() if each.dim() == 2}
    stored |= {f"{key.rpartition('.')[0]}.0.stack" for key, each in floats.items() if each.dim() == 3}
    return {
        rf"re:{re.escape(expert[1])}(\..*)?$" if (expert := EXPERT.fullmatch(name)) else name
        for name in (own - {*quantised}) | stored
        if EXPERT.fullmatch(name) or not name.endswith(".0.stack")
    }


def _packed_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, module in model._modules.items():
        if isinstance(module, ScaledActivation):
            raise ValueError(
                f"{prefix}{key} cannot be saved: compressed-tensors has no scales on activations"
            )
        if isinstance(module, (PackedLinear, PackedExperts)):
            yield prefix + key, module
        elif module is not None:
            yield from _packed_modules(module, f"{prefix}{key}.")


def _stored_name(names: StoredNames, name: str, as_stored: Any) -> str:
    """A layer that the first checkpoint had fused with others keeps its own name."""
    key = f"{name}.weight"
    is_converted = any(
        re.search(pattern, key) for rule in names.converters.values() for pattern in rule.target_patterns
    )
    for stored in [*([] if is_converted else as_stored({key: torch.empty(2, 2)})), key]:
        if names.place(stored) == (key, None):
            return stored.removesuffix(".weight")
    raise ValueError(f"{name} cannot be saved quantised: transformers would convert it as it loads")


def _stored_experts(
    names: StoredNames, name: str, module: PackedExperts, as_stored: Any
) -> dict[str, Matrix]:
    key = next(iter(as_stored({f"{name}.down_proj": torch.empty(module.num_experts, 2, 2)})))
    stored = expert[1] if (expert := EXPERT.match(key)) else key.rpartition(".down_proj")[0]
    if (spelling := names.spell_experts(stored)) is None:
        raise ValueError(f"{name} cannot be saved quantised: transformers reads these experts only as stacks")
    return {f"{stored}.{number}.{spelling[key]}": matrix for number, key, matrix in module.matrices()}
