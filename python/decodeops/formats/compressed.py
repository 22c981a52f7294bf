"""Writes packed matrices as compressed-tensors stores them. Codes and scales are moved, never rounded."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.formats.checkpoints import TOP_BITS, Packed
from decodeops.formats.fp8 import Fp8Weight
from decodeops.formats.int4 import Int4Weight, regroup
from decodeops.formats.mxfp4 import Mxfp4Weight
from decodeops.formats.nvfp4 import Nvfp4Weight
from decodeops.formats.schemes import Config
from decodeops.reference.codes import (
    MXFP4_BLOCK,
    NVFP4_BLOCK,
    SCALE_BLOCK,
    Quantization,
    join_nibbles,
    split_nibbles,
)

_LARGEST_GROUP = 128  # vLLM's kernels take this, its divisors, and whole rows


class Layout(NamedTuple):
    """How some layers are stored: one of the config's `config_groups`."""

    format: str
    strategy: str
    group_size: int | None = None
    symmetric: bool = True
    is_reordered: bool = False
    quantize_x: Quantization | None = None


NVFP4 = Layout("nvfp4-pack-quantized", "tensor_group", NVFP4_BLOCK)
MXFP4 = Layout("mxfp4-pack-quantized", "group", MXFP4_BLOCK)
FP8_ROWS, FP8_BLOCKS = Layout("float-quantized", "channel"), Layout("float-quantized", "block")
_SCALE_DTYPES = {NVFP4: "torch.float8_e4m3fn", MXFP4: "torch.uint8"}


def int4_layout(sizes: Collection[tuple[int, int]], symmetric: bool, is_reordered: bool = False) -> Layout:
    """One for matrices of these group sizes and inputs. The format has no short last group."""
    if all(group_size >= inputs for group_size, inputs in sizes):
        return Layout("pack-quantized", "channel", None, symmetric, is_reordered)
    group_size = math.gcd(_LARGEST_GROUP, *(math.gcd(min(each), each[1]) for each in sizes))
    return Layout("pack-quantized", "group", group_size, symmetric, is_reordered)


def choose_layouts(matrices: Mapping[str, Packed]) -> dict[str, Layout]:
    """All in INT4 share one, since engines fuse layers."""
    int4 = [each for each in matrices.values() if isinstance(each, Int4Weight)]
    shared = int4_layout(
        {(each.group_size, 8 * each.weight.shape[1]) for each in int4},
        symmetric=all(each.zeros is None for each in int4),
        is_reordered=any(each.x_perm is not None for each in int4),
    )

    def layout_of(packed: Packed) -> Layout:
        if isinstance(packed, Fp8Weight):
            return FP8_BLOCKS if packed.has_blocks else FP8_ROWS
        return {Nvfp4Weight: NVFP4, Mxfp4Weight: MXFP4}.get(type(packed), shared)

    return {name: layout_of(packed) for name, packed in matrices.items()}


def check_stacked_experts(name: str, layout: Layout) -> None:
    """For experts that transformers stacks as it loads them."""
    if layout == NVFP4:
        raise ValueError(
            f"{name} cannot be saved in NVFP4: transformers would drop these experts' global scales without "
            "a word, and compute wrong logits. Choose INT4 or FP8"
        )


def to_tensors(layer: str, packed: Packed, layout: Layout) -> dict[str, Tensor]:
    """The layer's tensors by their full names, as copies on the CPU."""
    if isinstance(packed, Int4Weight):
        tensors = _from_int4(packed, layout)
    elif isinstance(packed, Fp8Weight):
        scales = packed.weight_scales
        tensors = {"weight": packed.weight, "weight_scale": scales.view(len(scales), -1)}
    elif isinstance(packed, Mxfp4Weight):
        tensors = {"weight_packed": packed.weight, "weight_scale": packed.weight_scales}
    else:
        alpha = packed.alpha.flatten()
        if (alpha != alpha[0]).any():
            raise ValueError(f"{layer} cannot be saved: compressed-tensors has one global scale for all rows")
        tensors = {"weight_packed": packed.weight, "weight_scale": packed.weight_scales}
        tensors["weight_global_scale"] = alpha[:1].reciprocal()
    return {
        f"{layer}.{key}": tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }


def _from_int4(packed: Int4Weight, layout: Layout) -> dict[str, Tensor]:
    outputs, inputs = len(packed.weight), 8 * packed.weight.shape[1]
    packed = regroup(packed, layout.group_size or inputs)
    words = packed.weight ^ TOP_BITS
    tensors = {"weight_scale": packed.scales, "weight_shape": torch.tensor([outputs, inputs])}
    if layout.is_reordered:
        columns = torch.arange(inputs, device=words.device)
        if packed.x_perm is not None:
            columns = packed.x_perm.argsort()
            words = join_nibbles(split_nibbles(words)[:, columns]).view(torch.int32)
        if layout.group_size:
            tensors["weight_g_idx"] = (columns // layout.group_size).int()
    if not layout.symmetric:
        zeros = torch.zeros_like(packed.scales, dtype=torch.int8) if packed.zeros is None else packed.zeros
        nibbles = F.pad(zeros.T + 8, (0, -outputs % 8)).to(torch.uint8)
        packed_zeros = join_nibbles(nibbles.flatten()).view(torch.int32)
        tensors["weight_zero_point"] = packed_zeros.view(len(nibbles), -1).T
    return tensors | {"weight_packed": words}


def describe(layouts: Mapping[str, Layout], ignore: Iterable[str], has_experts: bool) -> dict[str, Any]:
    """config.json's `quantization_config`.

    Args:
        layouts: For each quantised layer.
        ignore: The names or patterns of the other linear layers.
        has_experts: vLLM runs FP8 experts only with FP8 activations, which the config then asks for.
    """
    groups = {}
    for index, (layout, _) in enumerate(Counter(layouts.values()).most_common()):
        is_fp8, is_int = layout.format == "float-quantized", layout.format == "pack-quantized"
        weights = {
            "num_bits": 8 if is_fp8 else 4,
            "type": "int" if is_int else "float",
            "strategy": layout.strategy,
            "group_size": layout.group_size,
            "block_structure": [SCALE_BLOCK] * 2 if layout.strategy == "block" else None,
            "symmetric": layout.symmetric,
            "actorder": "group" if layout.is_reordered and layout.group_size else None,
            "dynamic": False,
        } | ({"scale_dtype": _SCALE_DTYPES[layout]} if layout in _SCALE_DTYPES else {})
        quantize_x = layout.quantize_x
        if is_fp8 and has_experts and not quantize_x:
            quantize_x = "group" if layout.strategy == "block" else "row"
        groups[f"group_{index}"] = {
            "targets": [name for name, each in layouts.items() if each == layout] if index else ["Linear"],
            "format": layout.format,
            "weights": weights,
            "input_activations": quantize_x and _describe_inputs(quantize_x),
        }
    formats = {layout.format for layout in layouts.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(set(ignore)),
    }


def _describe_inputs(quantize_x: Quantization) -> dict[str, Any]:
    """The format has no scales that are powers of two, so "group_e8m0" becomes "group"."""
    inputs = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": quantize_x != "tensor"}
    if quantize_x in ("tensor", "row"):
        return inputs | {"strategy": "token" if quantize_x == "row" else "tensor"}
    return inputs | {"strategy": "group", "group_size": SCALE_BLOCK}


def infer_config(tensors: Mapping[str, Tensor], layer: str) -> Config:
    """That of a layer that `to_tensors` wrote, told from its tensors. Empty for any other layer."""
    scales, shape = tensors.get(f"{layer}.weight_scale"), tensors.get(f"{layer}.weight_shape")
    if scales is None or scales.dim() != 2:
        return {}
    if f"{layer}.weight_global_scale" in tensors:
        layout = NVFP4
    elif scales.dtype == torch.uint8:
        layout = MXFP4
    elif shape is not None:
        symmetric, is_reordered = (
            f"{layer}.weight_zero_point" not in tensors,
            f"{layer}.weight_g_idx" in tensors,
        )
        layout = Layout("pack-quantized", "group", int(shape[-1]) // scales.shape[1], symmetric, is_reordered)
    else:
        layout = FP8_ROWS  # The reader tells rows from blocks
    return describe({layer: layout}, [], has_experts=False)
