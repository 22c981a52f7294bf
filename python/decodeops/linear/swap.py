"""Replaces a model's `nn.Linear` layers. If a call raises, the model is as it was."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.formats import from_checkpoint
from decodeops.formats._checks import K_MULTIPLE
from decodeops.linear.modules import Fp4Linear, Int4Linear, PackedLinear, layer_for

_MARKS_OF_QUANTISATION = (".qweight", ".weight_packed", ".weight_scale")


def quantize_linears(
    model: nn.Module,
    layer_type: type[Int4Linear] | type[Fp4Linear] = Int4Linear,
    *,
    skip: Collection[str] = (),
    untie: bool = False,
    **options: Any,
) -> dict[str, str]:
    """Quantises a model's linear layers, in place.

    Args:
        model: Any module. One on the meta device gets empty layers, ready for a state dict.
        layer_type: `Int4Linear` or `Fp4Linear`.
        skip: Names of layers to leave, with shell wildcards: "lm_head", "*.gate". Each must match one.
        untie: Also quantise a layer whose weight something else keeps, such as an output head that is tied
            to the embedding. That is faster, but takes more memory.
        options: For `layer_type.from_linear`.

    Returns:
        The names of the linear layers that were left as they are, each with the reason.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, (Int4Linear, Fp4Linear))):
        raise ValueError(f"layer_type must be the class Int4Linear or Fp4Linear, got {layer_type!r}")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers = _linear_layers(model)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise ValueError(
                f"skip must hold patterns that match a linear layer's full name, got {pattern!r}"
            )
    reasons = {name: _obstacle(model, name) or _unfit(linear) for name, linear in layers.items()}
    reasons |= {name: "skipped" for name in layers if any(fnmatchcase(name, each) for each in patterns)}
    if not untie:
        reasons |= _ties(model, {name: linear for name, linear in layers.items() if not reasons[name]})
    chosen = {name: linear for name, linear in layers.items() if not reasons[name]}

    by_weight: dict[Tensor, Any] = {}
    by_linear: dict[nn.Linear, PackedLinear] = {}
    for linear in dict.fromkeys(chosen.values()):
        if (twin := by_weight.get(linear.weight)) is None:
            by_linear[linear] = by_weight[linear.weight] = layer_type.from_linear(linear, **options)
        else:
            by_linear[linear] = twin.from_packed(
                twin.packed, linear.bias, batch_invariant=twin.batch_invariant
            )
    _replace(model, {name: by_linear[linear] for name, linear in chosen.items()})
    return {name: reason for name, reason in reasons.items() if reason}


def load_linears(
    model: nn.Module,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    *,
    batch_invariant: bool = False,
) -> dict[str, Tensor]:
    """Replaces each linear layer that a 4-bit checkpoint has quantised, in place.

    Args:
        model: Its layers have the checkpoint's names. New layers go to the old ones' device, or stay on that
            of the tensors if it is the meta device.
        config: The checkpoint's `quantization_config`.
        tensors: All of the checkpoint's tensors, from every shard.
        batch_invariant: For the new layers.

    Returns:
        The tensors of the rest of the model, for `model.load_state_dict(rest, strict=False)`.
    """
    owners = {key: key.rpartition(".")[0] for key in tensors}
    stored = set(owners.values())
    layers = _linear_layers(model)
    _check_places(model, layers, {owners[key] for key in tensors if key.endswith(_MARKS_OF_QUANTISATION)})
    replacements = {}
    for name, linear in layers.items():
        if name not in stored or (packed := from_checkpoint(config, tensors, name)) is None:
            continue
        if reason := _obstacle(model, name):
            raise ValueError(f"{name} cannot be replaced: {reason}")
        bias = tensors.get(f"{name}.bias")
        layer = layer_for(packed, bias, batch_invariant=batch_invariant)
        wanted, got = ([each.out_features, each.in_features] for each in (linear, layer))
        if wanted != got:
            raise ValueError(f"{name} must be of shape {wanted} in the checkpoint, got {got}")
        if bias is None and linear.bias is not None:
            raise ValueError(f"{name}.bias must be among the tensors, as the model has one, got none")
        replacements[name] = layer if linear.weight.is_meta else layer.to(linear.weight.device)
    _replace(model, replacements)
    return {key: tensors[key] for key, owner in owners.items() if owner not in replacements}


def _check_places(model: nn.Module, layers: Collection[str], quantised: set[str]) -> None:
    """`load_state_dict(strict=False)` would drop a quantised layer that replaced nothing."""
    if unplaced := sorted(quantised.difference(layers)):
        module = dict(model.named_modules(remove_duplicate=False)).get(unplaced[0])
        got = "no module of that name" if module is None else type(module).__name__
        raise ValueError(
            f"{unplaced[0]} must be an nn.Linear of the model, as the checkpoint has quantised it, got {got} "
            f"({len(unplaced)} of {len(quantised)} quantised layers have no place)"
        )


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Under every name, for a layer that has several."""
    if isinstance(model, nn.Linear):
        raise ValueError("model must be a module that holds linear layers, got a bare one: use from_linear")
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}


def _obstacle(model: nn.Module, name: str) -> str | None:
    """Why another module would not do what this one does."""
    linear, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, (nn.MultiheadAttention, nn.TransformerEncoderLayer)):
        return f"{type(parent).__name__} reads its weight directly"
    if type(linear) is not nn.Linear:
        return f"it is a {type(linear).__name__}"
    if linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear):
        return "it has hooks"
    return None


def _unfit(linear: nn.Linear) -> str | None:
    """Why the quantisers would refuse the layer."""
    if linear.weight.dtype not in FLOATS:
        return f"its weight is {linear.weight.dtype}"
    if linear.weight.numel() == 0:
        return "it is empty"
    if linear.in_features % K_MULTIPLE:
        return f"its {linear.in_features} inputs are no multiple of {K_MULTIPLE}"
    return None


def _ties(model: nn.Module, chosen: Mapping[str, nn.Linear]) -> dict[str, str]:
    """The chosen layers whose float weight would stay in the model, and who would hold it."""
    parameters = model.named_parameters(remove_duplicate=False)
    kept: dict[Tensor, str] = {
        weight: name for name, weight in parameters if name.rpartition(".")[0] not in chosen
    }
    return {
        name: f"tied to {kept[linear.weight]}" for name, linear in chosen.items() if linear.weight in kept
    }


def _replace(model: nn.Module, layers: Mapping[str, PackedLinear]) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
