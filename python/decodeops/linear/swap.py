"""Replaces a model's `nn.Linear` layers. If a call raises, the model is as it was."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.linear._stored_state import accept_stored_state
from decodeops.linear.modules import Fp4Linear, Fp8Linear, Int4Linear, PackedLinear


def quantize_linears(
    model: nn.Module,
    layer_type: type[Int4Linear] | type[Fp4Linear] | type[Fp8Linear] = Int4Linear,
    *,
    skip: Collection[str] = (),
    untie: bool = False,
    **options: Any,
) -> dict[str, str]:
    """Quantises a model's linear layers, in place.

    Args:
        model: Any module. One on the meta device gets empty layers, ready for a state dict.
        layer_type: `Int4Linear`, `Fp4Linear` or `Fp8Linear`.
        skip: Names of layers to leave, with shell wildcards: "lm_head", "*.gate". Each must match one.
        untie: Also quantise a layer whose weight something else keeps, such as an output head that is tied
            to the embedding. That is faster, but takes more memory.
        options: For `layer_type.from_linear`.

    Returns:
        The names of the linear layers that were left as they are, each with the reason.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, (Int4Linear, Fp4Linear, Fp8Linear))):
        raise ValueError(
            f"layer_type must be the class Int4Linear, Fp4Linear or Fp8Linear, got {layer_type!r}"
        )
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers = linear_layers(model)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise ValueError(
                f"skip must hold patterns that match a linear layer's full name, got {pattern!r}"
            )
    reasons = {
        name: obstacle(model, name) or _unfit(linear, layer_type.k_multiple)
        for name, linear in layers.items()
    }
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
                twin._as_stored(), linear.bias, batch_invariant=twin.batch_invariant
            )
    replace(model, {name: by_linear[linear] for name, linear in chosen.items()})
    return {name: reason for name, reason in reasons.items() if reason}


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Under every name, for a layer that has several."""
    if isinstance(model, nn.Linear):
        raise ValueError("model must be a module that holds linear layers, got a bare one: use from_linear")
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}


def obstacle(model: nn.Module, name: str) -> str | None:
    """Why another module would not do what this one does."""
    linear, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, (nn.MultiheadAttention, nn.TransformerEncoderLayer)):
        return f"{type(parent).__name__} reads its weight directly"
    if type(linear) is not nn.Linear:
        return f"it is a {type(linear).__name__}"
    if linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear):
        return "it has hooks"
    return None


def _unfit(linear: nn.Linear, multiple: int) -> str | None:
    """Why the quantisers would refuse the layer."""
    if linear.weight.dtype not in FLOATS:
        return f"its weight is {linear.weight.dtype}"
    if linear.weight.numel() == 0:
        return "it is empty"
    if linear.in_features % multiple:
        return f"its {linear.in_features} inputs are no multiple of {multiple}"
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


def replace(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    accept_stored_state(model)
    for name, layer in layers.items():
        model.set_submodule(name, layer.train(model.get_submodule(name).training))
