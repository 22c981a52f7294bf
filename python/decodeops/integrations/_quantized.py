"""Puts an engine's linear layers and experts on the GEMVs, in the same way for vLLM and SGLang.

The engine's own config and methods create, shard and load each layer. The one step that changes is the last,
where the engine would repack the checkpoint's tensors for its kernel. A 4-bit linear layer is converted
instead, and one that the GEMVs cannot run simply takes that step after all. FP8 layers and experts take it,
and then share their weights with our kernels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from decodeops.formats import Int4Weight, Nvfp4Weight, UnsupportedScheme, fuse, read_scheme
from decodeops.formats.checkpoints import read_layer
from decodeops.formats.schemes import Config, Scheme, read_fp8_activations
from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._shared_weights import FP8, share_fp8_linear
from decodeops.linear.modules import layer_for
from decodeops.reference.codes import Quantization

NAME = "decodeops"
NVFP4 = "modelopt_fp4"
_READABLE = ("gptq", "awq", "compressed-tensors", NVFP4)  # Each is a part of the engines' names for it
_GLOBAL_SCALES = {"nvfp4-pack-quantized": "weight_global_scale", "modelopt": "weight_scale_2"}
# These do not describe one shard or part. The scales are for FP4 activations, which stay in 16 bits.
_OF_THE_WHOLE_LAYER = ("weight_shape", "input_scale", "input_global_scale")
# With these, SGLang's models mark a layer whose FP4 input they make themselves, or whose kernel they call.
_FUSION_MARKS = ("_accepts_prequantized_fp4", "_interleave_for_swiglu_fusion")


def stock_method(config: Config, config_classes: Iterable[Any], **model: Any) -> str:
    """The name of the quantisation method that the engine would choose if no flag named one."""
    config = {"quant_method": NVFP4, **config}
    claims = (each.override_quantization_method(config, None, **model) for each in config_classes)
    return next(filter(None, claims), config["quant_method"])


def claim(stock_name: str) -> str:
    """The method to load a checkpoint with: ours, unless none of its layers could be."""
    if stock_name == "fp8" or any(family in stock_name for family in _READABLE):
        return NAME
    log_fallback("the weights", f"{stock_name} checkpoints are not supported")
    return stock_name


class ConfigFacts:
    """What both engines ask of a quantisation config's class."""

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80


class Engine(NamedTuple):
    """What differs between the engines."""

    linear_class: type
    experts_class: type
    # Takes a layer, quantize_x and batch_invariant, or raises ValueError
    share_experts: Callable[[Any, Quantization | None, bool], None]
    is_deterministic: Callable[[], bool]
    is_offloading: Callable[[], bool]


@dataclass
class Takeover:
    """Stands in for `get_quant_method` on one instance of an engine's config, and is pickled with it.

    The config keeps its class and its name, by which the engine treats experts and the KV cache.
    """

    stock: Any
    config: Config
    engine: Engine

    def __call__(self, layer: Any, prefix: str) -> Any:
        method = type(self.stock).get_quant_method(self.stock, layer, prefix)
        kind, is_experts = type(method).__name__, isinstance(layer, self.engine.experts_class)
        if method is None or "KVCache" in kind or ("Unquantized" in kind and not is_experts):
            return method
        if not is_experts and not isinstance(layer, self.engine.linear_class):
            log_fallback(prefix, f"{type(layer).__name__} is not a linear layer")
        elif self.engine.is_offloading():  # The engines move the parameters that they made, and no others
            log_fallback("the weights", "offloading them to the CPU is not supported")
        else:
            process = method.process_weights_after_loading
            method.process_weights_after_loading = partial(self._finish_loading, prefix, process)
        return method

    def _finish_loading(self, prefix: str, process: Callable[[Any], None], layer: Any) -> None:
        if isinstance(layer, self.engine.experts_class):
            share = partial(self.engine.share_experts, layer)
            name = f"{prefix}.0.down_proj"
        elif hasattr(layer, "weight") and layer.weight.dtype == FP8:
            share = partial(share_fp8_linear, layer, layer.weight.data)
            name = self._names(prefix)[0]
        else:
            return self._convert(prefix, process, layer)
        process(layer)
        try:
            share(read_fp8_activations(self.config, name), self.engine.is_deterministic())
        except ValueError as reason:
            log_fallback(prefix, reason)

    def _names(self, prefix: str) -> list[str]:
        """A config knows a fused layer only by its parts."""
        parent, dot, name = prefix.rpartition(".")
        return [parent + dot + part for part in (self.stock.packed_modules_mapping or {}).get(name, [name])]

    def _convert(self, prefix: str, repack: Callable[[Any], None], layer: Any) -> None:
        try:
            weight = read_shard(self.config, layer, self._names(prefix))
        except ValueError as reason:
            log_fallback(prefix, reason)
            repack(layer)
        else:
            _install(layer, weight, self.engine.is_deterministic())


def read_shard(config: Config, layer: Any, names: list[str]) -> Int4Weight | Nvfp4Weight:
    """Converts what an engine has loaded into one rank's part of a layer, or raises ValueError.

    `names` are the checkpoint's for the layer: several if the engine has fused it.
    """
    if any(getattr(layer, mark, False) for mark in _FUSION_MARKS):
        raise UnsupportedScheme("the model fuses it with an FP4 activation kernel")
    scheme = read_scheme(config, names[0])
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    if scheme.needs_group_index and inputs != layer.input_size:
        raise UnsupportedScheme("a row-parallel shard of an activation-order layer has unequal groups")

    parameters = layer.named_parameters(recurse=False)
    tensors = {key: parameter.data for key, parameter in parameters if key not in _OF_THE_WHOLE_LAYER}
    if "g_idx" in tensors and not scheme.needs_group_index and not _is_grouping(tensors["g_idx"], scheme):
        del tensors["g_idx"]  # It counts the whole layer's groups, or the checkpoint had none to fill it with
    if scheme.layout in _GLOBAL_SCALES:
        pieces = _fused_parts(tensors, _GLOBAL_SCALES[scheme.layout], layer.logical_widths)
        parts = [read_layer(config, piece, names[0]) for piece in pieces]
    elif scheme.layout.startswith("gptq") and len({read_scheme(config, name) for name in names}) > 1:
        pieces = _gptq_parts(tensors, layer.output_partition_sizes)
        parts = [read_layer(config, piece, name) for piece, name in zip(pieces, names, strict=True)]
    else:
        parts = [read_layer(config, tensors, names[0])]
    weight: Any = parts[0] if len(parts) == 1 else fuse(parts)  # type: ignore[type-var]

    # The engine matches a config's targets to layers in its own way. These would show a disagreement.
    is_reordered_unasked = "weight_g_idx" in tensors and not scheme.needs_group_index
    if weight is None or 2 * weight.weight[0].nbytes != inputs or is_reordered_unasked:
        raise UnsupportedScheme(f"its tensors are not those of {scheme}")
    return weight


def _is_grouping(g_idx: Tensor, scheme: Scheme) -> bool:
    in_order = torch.arange(len(g_idx), device=g_idx.device) // (scheme.group_size or len(g_idx) or 1)
    return len(g_idx) > 0 and bool((g_idx.sort().values == in_order).all())


def _gptq_parts(tensors: dict[str, Tensor], widths: list[int]) -> list[dict[str, Tensor]]:
    """The matrices of a fused layer whose parts have different overrides."""
    sizes = {"qweight": widths, "scales": widths, "qzeros": [width // 8 for width in widths]}
    split = {key: tensors[key].split(each, dim=1) for key, each in sizes.items()}
    return [tensors | {key: pieces[index] for key, pieces in split.items()} for index in range(len(widths))]


def _fused_parts(tensors: dict[str, Tensor], global_scale: str, widths: list[int]) -> list[dict[str, Tensor]]:
    """The NVFP4 matrices of a fused layer, such as q, k and v, each with its own global scale."""
    if len(tensors.get(global_scale, ())) != len(widths):
        raise UnsupportedScheme(f"it has no {global_scale} for each of its {len(widths)} parts")
    split = {key: tensor.split(widths) for key, tensor in tensors.items() if tensor.dim() == 2}
    return [
        tensors | {key: pieces[index] for key, pieces in split.items()} | {global_scale: scale}
        for index, scale in enumerate(tensors[global_scale])
    ]


def _install(layer: Any, weight: Int4Weight | Nvfp4Weight, batch_invariant: bool) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if name != "bias":  # Emptied rather than deleted, since models ask them for a dtype or a device
            empty = torch.nn.Parameter(parameter.data.new_empty(0), requires_grad=False)
            empty.weight_loader = refuse_to_reload  # type: ignore[attr-defined]
            setattr(layer, name, empty)
    layer.packed = layer_for(weight, batch_invariant=batch_invariant)
    layer.quant_method = PackedMethod()
    layer.requires_unquantized_input = True  # Or vLLM may hand an NVFP4 layer FP4 activations


class PackedMethod:
    """What either engine asks of a linear method once the weights are loaded."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.packed(x, bias)

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse_to_reload()


def refuse_to_reload(*args: Any, **options: Any) -> NoReturn:
    raise RuntimeError(f"--quantization {NAME} cannot load weights again: restart the engine")
