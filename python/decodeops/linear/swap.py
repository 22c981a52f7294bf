"""Replaces a model's `nn.Linear` layers. If a call raises, the model is as it was."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.formats.nvfp4 import quantize_nvfp4_together
from decodeops.linear._stored_names import is_of_transformers
from decodeops.linear._stored_state import replace
from decodeops.linear.modules import Fp4Linear, Fp8Linear, Int4Linear, PackedLinear
from decodeops.linear.placement import obstacle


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
    layers = linear_layers(model)
    skipped = dict.fromkeys(matching(skip, layers), "skipped")
    reasons = reasons_to_leave(model, layer_type.k_multiple, skipped, untie)
    chosen = {name: linear for name, linear in layers.items() if name not in reasons}

    by_weight: dict[Tensor, Any] = {}
    if layer_type is Fp4Linear and is_of_transformers(model):
        by_weight = _fp4_siblings(chosen, **options)
    by_linear: dict[nn.Linear, PackedLinear] = {}
    for linear in dict.fromkeys(chosen.values()):
        if (twin := by_weight.get(linear.weight)) is None:
            by_linear[linear] = by_weight[linear.weight] = layer_type.from_linear(linear, **options)
        else:
            by_linear[linear] = twin.from_packed(
                twin._as_stored(), linear.bias, batch_invariant=twin.batch_invariant
            )
    replace(model, {name: by_linear[linear] for name, linear in chosen.items()})
    return reasons


def fusable(inputs: Mapping[str, int]) -> list[list[str]]:
    """Groups layers, given with their K, that an engine may fuse, such as q, k and v."""
    groups = defaultdict(list)
    for name, k in inputs.items():
        owner, _, own = name.rpartition(".")
        groups[name if own in ("o_proj", "down_proj", "w2") else owner, k].append(name)
    return list(groups.values())


def _fp4_siblings(linears: Mapping[str, nn.Linear], **options: Any) -> dict[Tensor, Fp4Linear]:
    """An engine needs one global scale in the layers that it fuses."""
    inputs = {name: linear.in_features for name, linear in linears.items() if not linear.weight.is_meta}
    return {
        weight: Fp4Linear.from_packed(packed, **options)
        for weights in ([linears[name].weight for name in names] for names in fusable(inputs))
        for weight, packed in zip(weights, quantize_nvfp4_together(weights), strict=True)
    }


def matching(skip: Collection[str], names: Collection[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"skip must hold patterns that match a linear layer's full name, got {pattern!r}"
            )
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns)]


def reasons_to_leave(model: nn.Module, multiple: int, known: dict[str, str], untie: bool) -> dict[str, str]:
    """Adds to the `known` reasons those of the other linear layers that cannot be quantised."""
    layers = linear_layers(model)
    found = {name: obstacle(model, name) or _unfit(linear, multiple) for name, linear in layers.items()}
    reasons = {name: reason for name, reason in found.items() if reason} | known
    chosen = {name: linear for name, linear in layers.items() if name not in reasons}
    return reasons if untie else reasons | _ties(model, chosen)


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Under every name, for a layer that has several."""
    if isinstance(model, nn.Linear):
        raise ValueError("model must be a module that holds linear layers, got a bare one: use from_linear")
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}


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
