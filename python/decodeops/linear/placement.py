"""Finds the module of a model that each of a checkpoint's quantised layers replaces, and checks the rest."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decodeops._dtypes import FLOATS
from decodeops.formats.checkpoints import read_layer
from decodeops.formats.compressed import infer_config
from decodeops.formats.mxfp4 import Mxfp4Weight, read_mxfp4
from decodeops.formats.schemes import Config, read_fp8_activations
from decodeops.linear._stored_names import StoredNames, some
from decodeops.linear.modules import Fp8Linear, PackedLinear, layer_for
from decodeops.linear.routed import experts_for, shapes_of, split_stack, stacks_of

Tensors = Mapping[str, Tensor]

_MXFP4_STACK = "down_proj_blocks"  # As in gpt-oss's files
_MARKS_OF_QUANTISATION = (
    "qweight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "codes",
    _MXFP4_STACK,
)


class Replacement(NamedTuple):
    """What some stored tensors make of a module. A tensor that `build` returns is the module's new weight."""

    keys: list[str]
    build: Callable[[Tensors], nn.Module | Tensor]
    parameters: Collection[str]  # The module's own, for which the keys stand


class ScaledActivation(nn.Module):
    """Undoes the scales by which AWQ has multiplied the columns of the next layer."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)


def quantised_layers(tensors: Tensors, wanted: Collection[str]) -> dict[str, list[str]]:
    """The keys of each, by its stored name."""
    parts = {key: key.rpartition(".") for key in tensors}
    marks = (key for key, (_, _, kind) in parts.items() if kind in _MARKS_OF_QUANTISATION)
    layers: dict[str, list[str]] = {parts[key][0]: [] for key in marks if key not in wanted}
    for key, (owner, _, _) in parts.items():
        layers.get(owner, []).append(key)
    return layers


def plan(
    names: StoredNames, config: Config | None, tensors: Tensors, batch_invariant: bool
) -> tuple[dict[str, Replacement], list[str]]:
    """It reads no values.

    Returns:
        The replacements, by the model's names for the modules, and the quantised layers that have no place.
    """
    modules = dict(names.model.named_modules(remove_duplicate=False))
    replacements, homeless = _activation_scales(names, modules, tensors), []
    experts: dict[str, dict[tuple[int, str], _Stored]] = defaultdict(dict)
    for layer, keys in quantised_layers(tensors, names.wanted).items():
        stored = _Stored(layer, keys, config, batch_invariant)
        target, pattern = names.place(f"{layer}.weight")
        name = target.removesuffix(".weight")
        if expert := names.place_expert(layer):
            experts[expert[0]][expert[1:]] = stored
        elif pattern is not None:
            raise ValueError(f"{layer} is not supported quantised: transformers makes {target} from it")
        elif name in replacements:
            raise ValueError(f"{name} must be stored once, got it under two names")
        elif name in modules and f"{layer}.{_MXFP4_STACK}" in keys:
            replacements[name] = _for_mxfp4_stacks(name, modules[name], stored)
        elif name in modules:
            replacements[name] = _for_layer(names.model, name, stored)
        elif not names.is_unwanted(target):
            homeless.append(name)
    for name, layers in experts.items():
        replacements[name] = _for_experts(name, modules[name], layers)
    return replacements, homeless


class _Stored(NamedTuple):
    """One quantised layer of the checkpoint."""

    name: str
    keys: list[str]
    config: Config | None
    batch_invariant: bool

    def read(self, shape: Collection[int], needs_bias: bool, tensors: Tensors) -> PackedLinear:
        own = {key: tensors[key] for key in self.keys}
        packed = read_layer(self.config or infer_config(own, self.name), own, self.name)
        assert packed is not None  # It has a mark of quantisation
        bias = own.get(f"{self.name}.bias")
        layer = layer_for(
            packed, None if bias is None else bias.clone(), batch_invariant=self.batch_invariant
        )
        if (got := [layer.out_features, layer.in_features]) != list(shape):
            raise ValueError(f"{self.name} must be of shape {list(shape)} in the checkpoint, got {got}")
        if bias is None and needs_bias:
            raise ValueError(f"{self.name}.bias must be among the tensors, as the model has one, got none")
        if isinstance(layer, Fp8Linear):
            self._adopt_activation_scheme(layer, own)
        return layer

    def _adopt_activation_scheme(self, layer: Fp8Linear, tensors: Tensors) -> None:
        """Without a usable static scale, x stays exact. A layer's own state dict needs no config."""
        scheme = (
            "tensor"
            if f"{self.name}.codes" in tensors
            else read_fp8_activations(self.config or {}, self.name)
        )
        scale = tensors.get(f"{self.name}.input_scale")
        if scheme != "tensor":
            layer.quantize_x = scheme
        elif scale is not None and (scale.is_meta or 0 < scale.item() < math.inf):
            layer.quantize_x, layer.input_scale = scheme, scale.to(torch.float32, copy=True).view(1)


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


def is_router(model: nn.Module, name: str) -> bool:
    parent, _, own = name.rpartition(".")
    return ("gate" in own or "router" in own) and hasattr(model.get_submodule(parent), "experts")


def _for_layer(model: nn.Module, name: str, stored: _Stored) -> Replacement:
    module: Any = model.get_submodule(name)
    if isinstance(module, PackedLinear):
        stored = stored._replace(batch_invariant=stored.batch_invariant or module.batch_invariant)
    elif type(module) is not nn.Linear and is_router(model, name) and hasattr(module, "weight"):
        keys = [
            key for key in stored.keys if key.rpartition(".")[2] not in {*module.state_dict()} - {"weight"}
        ]
        read = partial(stored._replace(keys=keys).read, module.weight.shape, False)
        return Replacement(keys, partial(_as_floats, read, module.weight.dtype), ["weight"])
    elif not isinstance(module, nn.Linear):
        raise ValueError(
            f"{name} must be an nn.Linear of the model, as the checkpoint has quantised it, "
            f"got {type(module).__name__}"
        )
    elif reason := obstacle(model, name):
        raise ValueError(f"{name} cannot be replaced: {reason}")
    build = partial(stored.read, (module.out_features, module.in_features), module.bias is not None)
    return Replacement(stored.keys, build, list(module.state_dict()))


def _as_floats(read: Callable[[Tensors], PackedLinear], dtype: torch.dtype, tensors: Tensors) -> Tensor:
    """For a router, which reads its weight itself."""
    layer = read(tensors)
    if layer.bias is not None and layer.bias.any():
        raise ValueError("a quantised router has a bias in the checkpoint, and none in the model")
    if isinstance(layer, Fp8Linear):
        layer.quantize_x = None  # Or the identity's rounding would scale every weight
    identity = torch.eye(layer.in_features, dtype=torch.float32, device=layer.codes.device)
    return layer(identity).T.to(dtype).contiguous()


def _check_plain(name: str, module: nn.Module) -> None:
    if not stacks_of(module):
        raise ValueError(f"{name} cannot be replaced: {type(module).__name__} is more than plain experts")


def _for_mxfp4_stacks(name: str, module: Any, stored: _Stored) -> Replacement:
    """They are [E, N, K] whichever way the module holds its own, with its order of gates and ups."""
    _check_plain(name, module)
    stacks, suffixes = stacks_of(module), ["blocks", "scales", *["bias"] * module.has_bias]
    expected = {f"{stored.name}.{stack}_{suffix}" for stack in stacks for suffix in suffixes}
    if odd := sorted(expected ^ {*stored.keys}):
        raise ValueError(f"{name} must have MXFP4 stacks and no more, which {some(odd)} contradict")
    shapes, count, dtype = shapes_of(module), len(module.down_proj), module.down_proj.dtype

    def build(tensors: Tensors) -> nn.Module:
        experts: list[dict[str, PackedLinear]] = [{} for _ in range(count)]
        for stack, projections in stacks.items():
            key, (outputs, inputs) = f"{stored.name}.{stack}", shapes[projections[0]]
            fields, rows = [*read_mxfp4(tensors, key)], (count, len(projections) * outputs)
            check_tensor(f"{key}_blocks", fields[0], fields[0].new_empty(*rows, inputs // 2, device="meta"))
            if module.has_bias:
                fields.append(tensors[f"{key}_bias"])
                check_tensor(f"{key}_bias", fields[-1], torch.empty(rows, device="meta"))
            for expert, *parts in zip(experts, *(split_stack(module, stack, f) for f in fields), strict=True):
                for own in projections:
                    codes, scales, *bias = (
                        each[own].clone(memory_format=torch.contiguous_format) for each in parts
                    )
                    packed = Mxfp4Weight(codes, scales)
                    expert[own] = layer_for(packed, *bias, batch_invariant=stored.batch_invariant)
        return experts_for(module, experts, dtype)

    return Replacement(stored.keys, build, [*module.state_dict()])


def _for_experts(name: str, module: Any, layers: Mapping[tuple[int, str], _Stored]) -> Replacement:
    _check_plain(name, module)
    shapes, numbers, dtype = shapes_of(module), range(len(module.down_proj)), module.down_proj.dtype
    expected = {(number, projection) for number in numbers for projection in shapes}
    if odd := sorted(expected ^ layers.keys()):
        raise ValueError(
            f"{name} must have {len(numbers)} experts in the checkpoint, all quantised or none, "
            f"which {some([f'{number}.{projection}' for number, projection in odd])} contradict"
        )

    def build(tensors: Tensors) -> nn.Module:
        experts = [
            {key: layers[number, key].read(shape, module.has_bias, tensors) for key, shape in shapes.items()}
            for number in numbers
        ]
        return experts_for(module, experts, dtype)

    return Replacement(
        [key for layer in layers.values() for key in layer.keys], build, [*module.state_dict()]
    )


def _activation_scales(
    names: StoredNames, modules: Mapping[str, nn.Module], tensors: Tensors
) -> dict[str, Replacement]:
    """AWQ's are those of a module that has no tensors, beside a layer of as many inputs."""

    def build(module: nn.Module, key: str, loaded: Tensors) -> nn.Module:
        return ScaledActivation(module, loaded[key].detach().clone())

    widths = {
        (name.rpartition(".")[0], each.in_features)
        for name, each in modules.items()
        if isinstance(each, nn.Linear)
    }
    scaled = {}
    for key in [key for key in tensors if key.endswith(".scales") and tensors[key].dim() == 1]:
        name = names.place_module(key.removesuffix(".scales"))
        is_read = (name.rpartition(".")[0], len(tensors[key])) in widths
        if is_read and name in modules and not modules[name].state_dict():
            scaled[name] = Replacement([key], partial(build, modules[name], key), [])
    return scaled


def check_tensor(name: str, tensor: Tensor, own: Tensor) -> None:
    """Raises if loading `tensor` in the place of `own` would fail, or would cast codes to floats."""
    if own.dtype in FLOATS and tensor.dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"{name} must be a float of 16 bits or more, got {tensor.dtype} with no scales")
    if tensor.shape != own.shape:
        raise ValueError(
            f"{name} must be of shape {list(own.shape)} in the checkpoint, got {list(tensor.shape)}"
        )


def check_floats(
    names: StoredNames, tensors: Tensors, needs_all: bool, besides: Collection[str] = ()
) -> None:
    """Checks what transformers is to load, and with `needs_all`, that it leaves no parameter random.

    Args:
        names: Of a transformers model.
        tensors: By their stored names. They may be on the meta device.
        needs_all: A model that gets a new head lacks that on purpose.
        besides: The model's tensors that come from elsewhere.
    """
    found = {*besides}
    for key, tensor in tensors.items():
        target, pattern = names.place(key)
        if isinstance(own := names.wanted.get(target), Tensor):
            check_tensor(key, tensor, own if pattern is None else own.new_empty(tensor.shape))
        found.update(names.targets(key))
    for tie in names.model.all_tied_weights_keys.items():
        found.update(tie if not found.isdisjoint(set(tie) - {*besides}) else ())
    missing = [name for name, _ in names.model.named_parameters() if name not in found]
    if needs_all and (missing := [name for name in missing if not names.is_optional(name)]):
        raise ValueError(f"the checkpoint lacks {some(missing)} of the model")
