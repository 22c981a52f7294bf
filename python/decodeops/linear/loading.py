"""Puts a 4-bit checkpoint into a model. Each stored tensor finds a place, and each parameter a value."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.formats import Fp8Weight, Int4Weight
from decodeops.formats.checkpoints import read_layer
from decodeops.formats.schemes import refuse_unsupported
from decodeops.formats.spare import is_spare
from decodeops.linear._stored_state import State, StoredNames, fill_ties, untie
from decodeops.linear.modules import layer_for
from decodeops.linear.swap import linear_layers, obstacle, replace
from decodeops.ops.quantize import dequantize_fp4, dequantize_int4
from decodeops.reference.codes import SCALE_BLOCK

_MARKS_OF_QUANTISATION = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "codes")


class ScaledActivation(nn.Module):
    """Undoes the scales by which AWQ has multiplied the columns of the next layer."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)


def load_linears(
    model: nn.Module,
    config: Mapping[str, Any] | None,
    tensors: Mapping[str, Tensor],
    *,
    batch_invariant: bool = False,
) -> dict[str, Tensor]:
    """Replaces each linear layer that a 4-bit checkpoint has quantised, in place.

    Args:
        model: Its layers have the checkpoint's names, or those that transformers gives them. New layers go
            to the old ones' device, or stay on that of the tensors if it is the meta device.
        config: The checkpoint's `quantization_config`. Saved `Int4Linear` and `Fp4Linear` layers need none.
        tensors: All of the checkpoint's tensors, from every shard.
        batch_invariant: For the new layers.

    Returns:
        All the rest of the model's tensors, by its own names, for `load_state_dict(rest, strict=False)`.

    Raises:
        ValueError: A tensor has no place in the model, or a parameter no tensor. The model is as it was.
    """
    linears, names = linear_layers(model), StoredNames(model)
    refuse_unsupported(config)
    quantised, floats = _split(tensors, names)
    new: dict[str, nn.Module] = {}
    stacked = {}
    for stored_name, own in quantised.items():
        target, pattern = names.place(f"{stored_name}.weight")
        name, bias = target.removesuffix(".weight"), own.get(f"{stored_name}.bias")
        read: Callable[[], Any] = partial(read_layer, config or {}, own, stored_name)
        if pattern is not None:
            stacked[f"{stored_name}.weight"] = partial(_dequantize, read, names.wanted[target].dtype)
            floats |= {} if bias is None else {f"{stored_name}.bias": bias}
        elif not names.is_unwanted(target):
            _check_place(model, name, linears)
            new[name] = _fitted(name, linears[name], layer_for(read(), bias, batch_invariant=batch_invariant))

    state = names.convert(floats | stacked)
    by_linear = {linears[name]: layer for name, layer in new.items()}  # A layer may have several names
    for name, linear in linears.items():
        if linear in by_linear and f"{name}.weight" not in state:
            new.setdefault(name, by_linear[linear])
    wanted = {name: each for name, each in names.wanted.items() if name.rpartition(".")[0] not in new}
    new |= _take_activation_scales(model, state, linears)
    in_fp32 = names.kept_in_fp32() & wanted.keys()
    state |= {name: state[name].float() for name in in_fp32 & state.keys() if state[name].dtype in FLOATS}
    untied = fill_ties(wanted, state)
    rest = _checked(names, wanted, state)

    if stacked:
        warnings.warn(
            f"{len(stacked)} quantised layers, such as {min(stacked)}, are loaded as floats, since the model "
            "holds them stacked or split. decodeops.models.load keeps Qwen3-MoE's experts in 4 bits",
            stacklevel=2,
        )
    for name in in_fp32:  # Or `load_state_dict` would round them
        wanted[name].data = wanted[name].data.float()
    untie(model, untied)
    replace(model, new)
    return rest


def _split(tensors: Mapping[str, Tensor], names: StoredNames) -> tuple[dict[str, State], State]:
    """The tensors of each quantised layer, and all the others."""
    parts = {key: key.rpartition(".") for key in tensors}
    marked = {
        owner
        for key, (owner, _, kind) in parts.items()
        if kind in _MARKS_OF_QUANTISATION and key not in names.wanted
    }
    quantised: dict[str, State] = defaultdict(dict)
    others: State = {}
    for key, (owner, _, _) in parts.items():
        (quantised[owner] if owner in marked else others)[key] = tensors[key]
    return quantised, others


def _dequantize(read: Callable[[], Any], dtype: torch.dtype) -> Tensor:
    packed = read()
    if isinstance(packed, Fp8Weight):
        scales = packed.weight_scales
        if packed.has_blocks:
            scales = scales.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
        outputs, inputs = packed.weight.shape
        return (packed.weight.float() * scales.view(len(scales), -1)[:outputs, :inputs]).to(dtype)
    op = dequantize_int4 if isinstance(packed, Int4Weight) else dequantize_fp4
    return op(**packed._asdict(), out_dtype=dtype)


def _check_place(model: nn.Module, name: str, linears: Collection[str]) -> None:
    if name not in linears:
        module = dict(model.named_modules(remove_duplicate=False)).get(name)
        got = "no module of that name" if module is None else type(module).__name__
        raise ValueError(
            f"{name} must be an nn.Linear of the model, as the checkpoint has quantised it, got {got}"
        )
    if reason := obstacle(model, name):
        raise ValueError(f"{name} cannot be replaced: {reason}")


def _fitted(name: str, linear: nn.Linear, layer: Any) -> nn.Module:
    wanted, got = ([each.out_features, each.in_features] for each in (linear, layer))
    if wanted != got:
        raise ValueError(f"{name} must be of shape {wanted} in the checkpoint, got {got}")
    if layer.bias is None and linear.bias is not None:
        raise ValueError(f"{name}.bias must be among the tensors, as the model has one, got none")
    return layer if linear.weight.is_meta else layer.to(linear.weight.device)


def _take_activation_scales(
    model: nn.Module, state: State, linears: Mapping[str, nn.Linear]
) -> dict[str, ScaledActivation]:
    """Takes from `state` the scales of each module that has no tensors, beside a layer of as many inputs."""
    modules, scaled = dict(model.named_modules(remove_duplicate=False)), {}
    readers = {(name.rpartition(".")[0], (each.in_features,)): each for name, each in linears.items()}
    for key in [key for key in state if key.endswith(".scales")]:
        name = key.removesuffix(".scales")
        module, reader = modules.get(name), readers.get((name.rpartition(".")[0], state[key].shape))
        if module is not None and reader is not None and not module.state_dict():
            scales = state.pop(key).detach().clone()
            scaled[name] = ScaledActivation(
                module, scales if reader.weight.is_meta else scales.to(reader.weight.device)
            )
    return scaled


def _checked(names: StoredNames, wanted: State, state: State) -> dict[str, Tensor]:
    """The wanted tensors. `load_state_dict(strict=False)` would pass over a surplus, a gap or a cast."""
    surplus = [
        name
        for name, tensor in state.items()
        if name not in wanted and not names.is_unwanted(name) and not is_spare(name, tensor)
    ]
    if surplus:
        raise ValueError(
            f"the model has no place for {_some(surplus)} of the checkpoint: build the model that it is for, "
            "or take out of `tensors` what you mean to drop"
        )
    missing = [
        name
        for name, own in wanted.items()
        if name not in state and isinstance(own, Tensor) and not names.is_optional(name)
    ]
    if missing:
        raise ValueError(
            f"the checkpoint lacks {_some(missing)} of the model: give `tensors` every shard, "
            "and the model's own values of what you mean to keep"
        )
    rest = {name: tensor for name, tensor in state.items() if name in wanted}
    for name, tensor in rest.items():
        own = wanted[name]
        if not isinstance(own, Tensor):
            continue
        if tensor.shape != own.shape:
            raise ValueError(
                f"{name} must be of shape {list(own.shape)} in the checkpoint, got {list(tensor.shape)}"
            )
        if own.dtype in FLOATS and tensor.dtype not in (*FLOATS, torch.float64):
            raise ValueError(f"{name} must be a float of 16 bits or more, got {tensor.dtype} with no scales")
    return rest


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
