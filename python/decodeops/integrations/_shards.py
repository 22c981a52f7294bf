"""Reads the 4-bit tensors that an engine has loaded into one rank's part of a layer."""

from typing import Any

import torch
from torch import Tensor

from decodeops.formats import Int4Weight, Nvfp4Weight, UnsupportedScheme, fuse, read_scheme
from decodeops.formats.checkpoints import read_layer
from decodeops.formats.schemes import Config, Scheme

Weight = Int4Weight | Nvfp4Weight

_INT4_LAYOUTS = ("gptq", "gptq_v2", "awq", "pack-quantized")
GLOBAL_SCALES = {"nvfp4-pack-quantized": "weight_global_scale", "modelopt": "weight_scale_2"}
# These do not describe one shard or part. The scales are for FP4 activations, which stay in 16 bits.
_OF_THE_WHOLE_LAYER = ("weight_shape", "input_scale", "input_global_scale")
# Room for the engines' own repacking, and for biases that experts might have had.
_NEVER_LOADED = ("g_idx_sort_indices", "blockscale_swizzled", "bias")
# With these, SGLang's models mark a layer whose FP4 input they make themselves, or whose kernel they call.
_FUSION_MARKS = ("_accepts_prequantized_fp4", "_interleave_for_swiglu_fusion")
_EXPERTS_AT_A_TIME = 16  # A conversion's temporaries are several times its tensors


def is_needed(key: str, scheme: Scheme) -> bool:
    """Whether a layer's values depend on this tensor, by the config."""
    if key.endswith(("qzeros", "zero_point")):
        return scheme.needs_zeros
    if key.endswith("g_idx"):
        return scheme.needs_group_index
    return not key.endswith(_OF_THE_WHOLE_LAYER + _NEVER_LOADED)


def _scheme(config: Config, name: str) -> Scheme:
    scheme = read_scheme(config, name)
    if scheme.layout not in (*_INT4_LAYOUTS, *GLOBAL_SCALES):
        raise UnsupportedScheme(f"the layout {scheme.layout} is not supported")
    return scheme


def read_linear(config: Config, layer: Any, names: list[str], loaded: dict[str, Tensor]) -> Weight:
    """Converts the tensors of a linear layer, or raises ValueError.

    `names` are the checkpoint's for the layer: several if the engine has fused it.
    """
    if any(getattr(layer, mark, False) for mark in _FUSION_MARKS):
        raise UnsupportedScheme("the model fuses it with an FP4 activation kernel")
    scheme = _scheme(config, names[0])
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    if scheme.needs_group_index and inputs != layer.input_size:
        raise UnsupportedScheme("a row-parallel shard of an activation-order layer has unequal groups")

    tensors = {key: tensor.data for key, tensor in loaded.items() if key not in _OF_THE_WHOLE_LAYER}
    if "g_idx" in tensors and not scheme.needs_group_index and not _is_grouping(tensors["g_idx"], scheme):
        del tensors["g_idx"]  # It counts the whole layer's groups, or the checkpoint had none to fill it with
    if scheme.layout in GLOBAL_SCALES:
        pieces = _fused_parts(tensors, GLOBAL_SCALES[scheme.layout], layer.logical_widths)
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


def read_stack(config: Config, name: str, loaded: dict[str, Tensor]) -> Weight:
    """One projection of a rank's experts, as a matrix of all their rows, or ValueError.

    `name` is the checkpoint's for one expert's matrix.
    """
    scheme = _scheme(config, name)
    if scheme.needs_group_index:
        raise UnsupportedScheme("experts in activation order are not supported")
    needed = {key: tensor for key, tensor in loaded.items() if is_needed(key, scheme)}
    if scheme.layout in GLOBAL_SCALES:
        return _nvfp4_stack(config, name, needed, GLOBAL_SCALES[scheme.layout])

    def joined(tensor: Tensor, first: int) -> Tensor:
        experts = tensor.data[first : first + _EXPERTS_AT_A_TIME]
        if scheme.layout != "pack-quantized":  # Its outputs come last
            return experts.transpose(0, 1).flatten(1)
        return (experts.mT if getattr(tensor, "is_transposed", False) else experts).flatten(0, 1)

    firsts = range(0, max(map(len, needed.values()), default=0), _EXPERTS_AT_A_TIME)
    pieces = [{key: joined(tensor, first) for key, tensor in needed.items()} for first in firsts]
    parts: Any = [read_layer(config, piece, name) for piece in pieces]
    if not parts or any(part is None for part in parts):
        raise UnsupportedScheme(f"their tensors are not those of {scheme}")
    return fuse(parts)


def _nvfp4_stack(config: Config, name: str, tensors: dict[str, Tensor], global_scale: str) -> Nvfp4Weight:
    """Each expert's gate, up and down have a global scale of their own."""
    if global_scale not in tensors:
        raise UnsupportedScheme(f"they have no {global_scale}")
    scales = tensors[global_scale].data.flatten().float()
    rows = {key: tensor.data.flatten(0, 1) for key, tensor in tensors.items() if key != global_scale}
    weight: Any = read_layer(config, rows | {global_scale: scales[:1]}, name)
    alpha = scales if global_scale == "weight_scale_2" else scales.reciprocal()
    return weight._replace(alpha=alpha.repeat_interleave(len(weight.weight) // len(alpha)))
