"""4-bit layers, whose converted tensors take the place of the checkpoint's.

They are parameters of the engine's layer, so the engine frees them when it sleeps. Weights that come later
are converted into the same memory, which keeps its CUDA graphs right.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from decodeops import fp4_gemv, gemv_int4
from decodeops.formats import Int4Weight, UnsupportedScheme, read_scheme
from decodeops.formats.schemes import Config
from decodeops.integrations._shards import Weight, is_needed, read_linear, read_stack
from decodeops.integrations._shared_weights import loaded_stacks
from decodeops.linear import ExpertWeights
from decodeops.reference.moe import MAX_EXPERTS

Tensors = dict[str, Tensor]
Converted = dict[str, Tensor | None]
_STACKS = ("w13", "w2")  # The engines' names for the gates and ups of all experts, and for their downs
_FIELDS = ("weight", "scales", "zeros", "alpha")
_PREFIX = "packed_"
_KEPT = ("bias", "e_score_correction_bias")  # The second is the router's


class Holder:
    """Puts converted tensors into a layer: those that it holds now, and any that are loaded later.

    Args:
        convert: From the layer's tensors to ours, or ValueError, which leaves the layer as it is.
        is_needed: Whether a later load must bring the tensor of this name.
        parts: From a tensor's name and its loader's further arguments, to how many such calls fill it.
    """

    def __init__(
        self,
        layer: Any,
        convert: Callable[[Tensors], Converted],
        is_needed: Callable[[str], bool],
        parts: Callable[[str, tuple[Any, ...]], int],
    ) -> None:
        self._convert, self._parts = convert, parts
        loaded = self._loaded(layer)
        self._replace(layer, loaded, convert(loaded))
        self._blanks = {name: each for name, each in loaded.items() if each.numel() and is_needed(name)}
        self._shapes = {name: parameter.shape for name, parameter in self._blanks.items()}
        self._calls: dict[str, set[tuple[Any, ...]]] = defaultdict(set)
        self._filled: set[str] = set()
        self._free_blanks()

    def finish_loading(self, layer: Any) -> None:
        """Stands in for `process_weights_after_loading`."""
        if self._calls:
            raise RuntimeError(f"the new weights lack parts of {sorted(set(self._blanks) - self._filled)}")
        loaded = self._loaded(layer)
        if any(tensor.numel() for tensor in loaded.values()):
            # vLLM's layerwise reload has made the layer anew, and then copies from it into the old tensors.
            self._replace(layer, loaded, self._like_the_first(self._convert(loaded)))

    @staticmethod
    def _loaded(layer: Any) -> Tensors:
        parameters = layer.named_parameters(recurse=False)
        return {name: each for name, each in parameters if name not in _KEPT and not name.startswith(_PREFIX)}

    def _replace(self, layer: Any, loaded: Tensors, converted: Converted) -> None:
        for name, parameter in loaded.items():  # Emptied rather than deleted, since models ask for a dtype
            empty = Parameter(parameter.data.new_empty(0), requires_grad=False)
            empty.weight_loader = self._loader(layer, name)  # type: ignore[attr-defined]
            setattr(layer, name, empty)
        for name, tensor in converted.items():
            layer.register_parameter(name, None if tensor is None else Parameter(tensor, requires_grad=False))
        self._sizes = {name: tensor.shape for name, tensor in converted.items() if tensor is not None}

    def _loader(self, layer: Any, name: str) -> Callable[..., Any]:
        def load(param: Tensor, loaded_weight: Tensor, *part: Any, **named_part: Any) -> Any:
            if (blank := self._blanks.get(name)) is None:
                return True
            call = (*part, *named_part.values())
            parts = self._parts(name, call)
            if not blank.numel():
                blank.data = blank.data.new_empty(self._shapes[name])
            result = blank.weight_loader(blank, loaded_weight, *part, **named_part)  # type: ignore[attr-defined]
            self._calls[name].add(call)
            if len(self._calls[name]) == parts:
                self._filled.add(name)
            if self._filled == set(self._blanks):  # SGLang's updates never say when they have ended
                self._update(layer)
            return result

        return load

    def _update(self, layer: Any) -> None:
        try:
            converted = self._like_the_first(self._convert(self._blanks))
            for name in self._sizes:
                getattr(layer, name).data.copy_(converted[name])
        finally:
            self._free_blanks()

    def _free_blanks(self) -> None:
        for blank in self._blanks.values():
            blank.data = blank.data.new_empty(0)
        self._calls.clear()
        self._filled.clear()

    def _like_the_first(self, converted: Converted) -> Converted:
        """A conversion drops zero points and orders that change nothing, but graphs hold the first ones."""
        device = next(tensor.device for tensor in converted.values() if tensor is not None)
        for name, tensor in converted.items():
            if tensor is not None and name not in self._sizes:
                raise RuntimeError(f"the new weights need {name}, unlike the first: restart the engine")
            if tensor is None and name.endswith("zeros") and name in self._sizes:
                converted[name] = torch.zeros(self._sizes[name], dtype=torch.int8, device=device)
            elif tensor is None and name in self._sizes:
                converted[name] = torch.arange(*self._sizes[name], dtype=torch.int32, device=device)
        return converted


def _named(stem: str, *tensors: Tensor | None) -> Converted:
    return {f"{_PREFIX}{stem}{field}": tensor for field, tensor in zip(_FIELDS, tensors, strict=True)}


class PackedMethod:
    """What either engine asks of a linear method once the weights are loaded, and what a step asks."""

    tokens: ClassVar = 256  # The largest batch that gains from fusions. Larger ones are ours too
    requires_device_loading = False

    def __init__(self, config: Config, layer: Any, names: list[str], batch_invariant: bool) -> None:
        """Converts the layer, or raises ValueError."""
        self.batch_invariant, self.group_size = batch_invariant, None
        schemes = [read_scheme(config, name) for name in names]

        def is_read(key: str) -> bool:
            is_order = key.endswith("g_idx") and layer.packed_x_perm is not None
            return is_order or any(is_needed(key, scheme) for scheme in schemes)

        def parts(key: str, call: tuple[Any, ...]) -> int:
            if not all(isinstance(shard, str | int | None) for shard in call):
                raise RuntimeError(f"cannot load the parts {call} of {key} again: restart the engine")
            return 1 if call in ((), (None,)) else len(layer.output_partition_sizes)

        read = partial(read_linear, config, layer, names)
        holder = Holder(layer, lambda loaded: self._tensors(read(loaded)), is_read, parts)
        self.process_weights_after_loading = holder.finish_loading

    def _tensors(self, weight: Weight) -> Converted:
        if isinstance(weight, Int4Weight):
            self.group_size = weight.group_size  # type: ignore[assignment]
            order = None if weight.x_perm is None else weight.x_perm.int()
            return _named("", weight.weight, weight.scales, weight.zeros, None) | {"packed_x_perm": order}
        alpha = weight.alpha.flatten().expand(len(weight.weight)).contiguous()
        return _named("", weight.weight, weight.weight_scales, None, alpha) | {"packed_x_perm": None}

    def operands(self, layer: Any) -> ExpertWeights | None:
        tensors = layer.packed_weight, layer.packed_scales, layer.packed_zeros, layer.packed_alpha
        return ExpertWeights(*tensors, self.group_size, layer.bias) if layer.packed_x_perm is None else None

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        weight, scales = layer.packed_weight, layer.packed_scales
        options["batch_invariant"] = self.batch_invariant
        if self.group_size is None:
            return fp4_gemv(weight, scales, x, alpha=layer.packed_alpha, bias=bias, **options)
        zeros, order = layer.packed_zeros, layer.packed_x_perm
        return gemv_int4(weight, scales, x, zeros, bias, group_size=self.group_size, x_perm=order, **options)

    multiply = apply


@dataclass
class PackedExperts:
    """A rank's 4-bit experts."""

    options: dict[str, Any]  # Of `expert_layer`
    group_sizes: dict[str, int | None]
    tokens: ClassVar = PackedMethod.tokens

    @classmethod
    def convert(
        cls, config: Config, layer: Any, name: str, experts: int, options: dict[str, Any]
    ) -> "PackedExperts":
        """Or ValueError. `name` is that of one expert's matrix, and `experts` counts those of all ranks."""
        packed, scheme = cls(options, {}), read_scheme(config, name)
        names = [key for key, _ in layer.named_parameters(recurse=False) if key.startswith(_STACKS)]
        if any("bias" in key for key in getattr(layer, "_loaded_expert_biases", names)):  # vLLM 0.36's GPTQ
            raise UnsupportedScheme("4-bit experts with biases are not supported")

        def tensors(loaded: Tensors) -> Converted:
            if unknown := [key for key in loaded if not key.startswith(_STACKS)]:
                raise UnsupportedScheme(f"{unknown[0]} is not supported")
            converted: Converted = {}
            for stack in _STACKS:
                own = {key.removeprefix(f"{stack}_"): x for key, x in loaded.items() if key.startswith(stack)}
                count = len(next(x for key, x in own.items() if is_needed(key, scheme)))
                if count > MAX_EXPERTS:
                    raise UnsupportedScheme(f"more than {MAX_EXPERTS} experts are not supported")
                stacked = ExpertWeights.from_packed(read_stack(config, name, own), count)
                packed.group_sizes[stack] = stacked.group_size
                converted |= _named(f"{stack}_", *stacked[:4])
            return converted

        def parts(key: str, call: tuple[Any, ...]) -> int:
            if not any(type(each) is int for each in call):
                raise RuntimeError(f"cannot load {key} again for all experts at once: restart the engine")
            return experts * (2 if key.startswith("w13") and options["gated"] else 1)

        holder = Holder(layer, tensors, lambda key: is_needed(key, scheme), parts)
        layer.quant_method.process_weights_after_loading = holder.finish_loading
        return packed

    def operands(self, layer: Any) -> list[ExpertWeights]:
        return [
            ExpertWeights(*(getattr(layer, f"{_PREFIX}{stack}_{x}") for x in _FIELDS))._replace(
                group_size=size
            )
            for stack, size in self.group_sizes.items()
        ]


@dataclass
class GptOssExperts:
    """A rank's MXFP4 experts of gpt-oss, which stay as the engine has loaded them."""

    options: dict[str, Any]  # Of `expert_layer`

    def __post_init__(self) -> None:
        self.options |= {"activation": "swiglu_oai", "gate_layout": "interleaved"}

    def operands(self, layer: Any) -> list[ExpertWeights]:
        return [ExpertWeights(weight, scales, bias=bias) for weight, scales, bias in loaded_stacks(layer)]
