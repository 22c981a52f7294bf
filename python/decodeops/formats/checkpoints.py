"""Converts a layer of a quantised checkpoint. Codes and scales are moved, never rounded."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from decodeops._dtypes import FLOATS
from decodeops.formats import fp8
from decodeops.formats._checks import K_MULTIPLE
from decodeops.formats.fp8 import Fp8Weight
from decodeops.formats.int4 import Int4Weight, with_inferable_groups
from decodeops.formats.mxfp4 import Mxfp4Weight
from decodeops.formats.nvfp4 import Nvfp4Weight
from decodeops.formats.schemes import Config, Scheme, UnsupportedScheme, describes_fp8, read_scheme
from decodeops.formats.spare import is_spare
from decodeops.reference.codes import MXFP4_BLOCK, NVFP4_BLOCK, join_nibbles, split_nibbles

Packed = Int4Weight | Nvfp4Weight | Mxfp4Weight | Fp8Weight

TOP_BITS = 0x88888888 - 2**32  # Flipping them subtracts 8 from each unsigned nibble of an int32
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
WEIGHT_NAMES = ("weight", "qweight", "weight_packed", "codes")  # A layer's matrix has one of these


def from_checkpoint(config: Config, tensors: Mapping[str, Tensor], layer: str = "") -> Packed | None:
    """The weight of one linear layer as the GEMVs take it, or None if the checkpoint left it unquantised.

    Args:
        config: config.json's `quantization_config`, or all of quantize_config.json, quant_config.json or
            hf_quant_config.json.
        tensors: The layer's own, such as "qweight", or the whole checkpoint's, such as "<layer>.qweight".
        layer: The layer's full name, such as "model.layers.0.mlp.up_proj".

    Raises:
        UnsupportedScheme: The GEMVs cannot run this layer, or it has a tensor that its format does not
            explain. The message names the setting or the tensor.
        ValueError: A tensor is missing, or does not fit the config.
    """
    packed = read_layer(config, tensors, layer)
    return with_inferable_groups(packed) if isinstance(packed, Int4Weight) else packed


def read_layer(config: Config, tensors: Mapping[str, Tensor], layer: str) -> Packed | None:
    """`from_checkpoint` with the groups as they are stored, for a caller that passes `group_size` on."""
    stored = _Layer(tensors, layer)
    packed: Packed | None
    if "weight" in stored and stored["weight"].dtype in FLOATS and "weight_scale" not in stored:
        packed, kind = None, "an unquantised layer"
    elif "codes" in stored:
        packed, kind = _from_state_dict(stored), "a layer of decodeops.linear"
    elif "weight" in stored and stored["weight"].dtype == fp8.DTYPE and describes_fp8(config, layer):
        packed, kind = _from_fp8(stored), "FP8"
    else:
        scheme = read_scheme(config, layer)
        packed, kind = _CONVERTERS[scheme.layout](stored, scheme), str(scheme)
    stored.refuse_unused(kind)
    return packed


class _Layer:
    """One layer's tensors, by their own names."""

    def __init__(self, tensors: Mapping[str, Tensor], name: str) -> None:
        self.tensors = tensors
        self.prefix = f"{name}." if name else ""
        self.key_prefix = self.prefix if any(self.prefix + key in tensors for key in WEIGHT_NAMES) else ""
        self.used = {"bias"}  # Which is the caller's to add

    def __contains__(self, key: str) -> bool:
        return self.key_prefix + key in self.tensors

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise ValueError(f"{self.prefix}{key} must be among the tensors, got none of that name")
        self.used.add(key)
        return self.tensors[self.key_prefix + key].detach()

    def refuse_unused(self, kind: object) -> None:
        for name in [name for name in self.tensors if name.startswith(self.key_prefix)]:
            key = name.removeprefix(self.key_prefix)
            if key not in self.used and not is_spare(self.prefix + key, self.tensors[name]):
                raise UnsupportedScheme(
                    f"{self.prefix}{key} is not supported: the layer's tensors are not those of {kind}"
                )

    def skip_if_all(self, key: str, *blanks: int) -> None:
        """compressed-tensors may store a tensor that its scheme has no use for, filled with one blank."""
        tensor = self.tensors.get(self.key_prefix + key)
        if tensor is not None and any((tensor.double() == blank).all() for blank in blanks):
            self.used.add(key)

    def take(self, key: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int | str, ...]) -> Tensor:
        """A checked tensor. A size that is given as a name may be anything."""
        tensor = self[key]
        sizes = zip(shape, tensor.shape, strict=False)
        fits = tensor.dim() == len(shape) and all(isinstance(want, str) or want == got for want, got in sizes)
        if tensor.dtype not in dtypes or not fits:
            raise ValueError(
                f"{self.prefix}{key} must be {' or '.join(map(str, dtypes))} [{', '.join(map(str, shape))}], "
                f"got {tensor.dtype} {list(tensor.shape)}"
            )
        return tensor

    def words(self, key: str, *shape: int | str) -> Tensor:
        return self.take(key, (torch.int32,), shape)

    def check_inputs(self, inputs: int, multiple: int) -> None:
        if inputs == 0 or inputs % multiple:
            raise UnsupportedScheme(
                f"{self.prefix[:-1] or 'a layer'} with {inputs} inputs is not supported: "
                f"they must be a positive multiple of {multiple}"
            )

    def group_shape(self, inputs: int, group_size: int | None) -> tuple[int, int]:
        """The size and the number of a row's groups."""
        self.check_inputs(inputs, K_MULTIPLE)
        size = min(group_size or inputs, inputs)
        return size, -(-inputs // size)

    def input_order(self, key: str, scheme: Scheme, inputs: int) -> Tensor | None:
        """The inputs sorted by their group, or None if they already are."""
        if key not in self and not scheme.needs_group_index:
            return None
        size, _ = self.group_shape(inputs, scheme.group_size)
        groups, order = self.take(key, (torch.int32, torch.int64), (inputs,)).sort(stable=True)
        positions = torch.arange(inputs, device=order.device)
        if (groups != positions // size).any():
            raise UnsupportedScheme(
                f"{self.prefix}{key} with groups of unequal sizes, as in a row-parallel shard of an "
                f"activation-order layer, is not supported: each must have {size} inputs"
            )
        return None if torch.equal(order, positions) else order.int()


def _int4_weight(
    words: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, order: Tensor | None
) -> Int4Weight:
    """From unsigned codes [N, K/8], in the order of the inputs, and unsigned zeros [N, groups]."""
    if order is not None:
        words = join_nibbles(split_nibbles(words)[:, order]).view(torch.int32)
    # Symmetric checkpoints store zero points too, all 8. The kernel without them is faster.
    zeros = None if zeros is None or (zeros == 8).all() else (zeros.to(torch.int8) - 8).contiguous()
    return Int4Weight((words ^ TOP_BITS).contiguous(), scales.contiguous(), zeros, group_size, order)


def _from_gptq(layer: _Layer, scheme: Scheme) -> Int4Weight:
    words = layer.words("qweight", "K/8", "N").T
    outputs, inputs = words.shape[0], 8 * words.shape[1]
    group_size, groups = layer.group_shape(inputs, scheme.group_size)
    scales = layer.take("scales", FLOATS, (groups, outputs)).T
    zeros = None
    if scheme.needs_zeros or "qzeros" in layer:
        zero_words = layer.words("qzeros", groups, -(-outputs // 8))
    if scheme.needs_zeros:
        # Version 1 stores zero - 1. Adding to whole words, carries and all, is GPTQModel's own conversion.
        zeros = split_nibbles(zero_words + (0x11111111 if scheme.layout == "gptq" else 0))[:, :outputs].T
    return _int4_weight(words, scales, zeros, group_size, layer.input_order("g_idx", scheme, inputs))


def _from_awq(layer: _Layer, scheme: Scheme) -> Int4Weight:
    def by_output(words: Tensor) -> Tensor:
        return split_nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLE_OF_OUTPUT].flatten(1).T

    codes = by_output(layer.words("qweight", "K", "N/8"))
    outputs, inputs = codes.shape
    group_size, groups = layer.group_shape(inputs, scheme.group_size)
    scales = layer.take("scales", FLOATS, (groups, outputs)).T
    zeros = by_output(layer.words("qzeros", groups, outputs // 8))
    words = join_nibbles(codes).view(torch.int32)
    return _int4_weight(words, scales, zeros, group_size, layer.input_order("g_idx", scheme, inputs))


def _from_pack_quantized(layer: _Layer, scheme: Scheme) -> Int4Weight:
    words = layer.words("weight_packed", "N", "K/8")
    outputs, inputs = words.shape[0], 8 * words.shape[1]
    if "weight_shape" in layer:  # The last word may be partly padding
        inputs -= -int(layer["weight_shape"][-1]) % 8
    group_size, groups = layer.group_shape(inputs, scheme.group_size)
    scales = layer.take("weight_scale", FLOATS, (outputs, groups))
    zeros = None
    if scheme.needs_zeros:
        zeros = split_nibbles(layer.words("weight_zero_point", -(-outputs // 8), groups).T)[:, :outputs].T
    else:
        layer.skip_if_all("weight_zero_point", 0, TOP_BITS)
    if not scheme.needs_group_index:
        layer.skip_if_all("weight_g_idx", -1)
    order = None if "weight_g_idx" in layer.used else layer.input_order("weight_g_idx", scheme, inputs)
    return _int4_weight(words, scales, zeros, group_size, order)


def _nvfp4_parts(layer: _Layer, codes_key: str, global_scale_key: str) -> tuple[Tensor, Tensor, Tensor]:
    codes = layer.take(codes_key, (torch.uint8, torch.float4_e2m1fn_x2), ("N", "K/2")).view(torch.uint8)
    _, blocks = layer.group_shape(2 * codes.shape[1], NVFP4_BLOCK)
    scales = layer.take("weight_scale", (torch.float8_e4m3fn,), (len(codes), blocks))
    global_scale = layer.take(global_scale_key, FLOATS, (1,) if layer[global_scale_key].dim() else ())
    # A tensor that is mapped from a file need not be aligned as the ops ask.
    return (
        codes.clone(memory_format=torch.contiguous_format),
        scales.contiguous(),
        global_scale.float().reshape(1),
    )


def _from_nvfp4_pack_quantized(layer: _Layer, scheme: Scheme) -> Nvfp4Weight:
    codes, scales, divisor = _nvfp4_parts(layer, "weight_packed", "weight_global_scale")
    layer.skip_if_all("weight_zero_point", 0)
    layer.used.add("weight_shape")  # The codes tell it
    return Nvfp4Weight(codes, scales, divisor.reciprocal())


def _from_modelopt(layer: _Layer, scheme: Scheme) -> Nvfp4Weight:
    return Nvfp4Weight(*_nvfp4_parts(layer, "weight", "weight_scale_2"))


def _from_mxfp4_pack_quantized(layer: _Layer, scheme: Scheme) -> Mxfp4Weight:
    layer.skip_if_all("weight_zero_point", 0)
    layer.used.add("weight_shape")  # The codes tell it
    return _mxfp4_weight(layer, "weight_packed", "weight_scale")


def _mxfp4_weight(layer: _Layer, codes_key: str, scales_key: str) -> Mxfp4Weight:
    codes = layer.take(codes_key, (torch.uint8, torch.float4_e2m1fn_x2), ("N", "K/2"))
    _, blocks = layer.group_shape(2 * codes.shape[1], MXFP4_BLOCK)
    scales = layer.take(scales_key, (torch.uint8, torch.float8_e8m0fnu), (len(codes), blocks))
    return Mxfp4Weight(
        *(each.view(torch.uint8).clone(memory_format=torch.contiguous_format) for each in (codes, scales))
    )


def _from_fp8(layer: _Layer) -> Fp8Weight:
    weight = layer.take("weight", (fp8.DTYPE,), ("N", "K"))
    layer.check_inputs(weight.shape[1], fp8.K_MULTIPLE)
    scales = layer[fp8.find_scales(layer.tensors, layer.key_prefix)]
    layer.skip_if_all("weight_zero_point", 0)
    return fp8.with_stored_scales(weight, scales)


def _from_state_dict(layer: _Layer) -> Packed:
    """That of one of our layers, which needs no config. The copies are aligned."""
    if layer["codes"].dtype == fp8.DTYPE:
        codes = layer.take("codes", (fp8.DTYPE,), ("N", "K"))
        sizes = fp8.count_blocks(*codes.shape) if layer["scales"].dim() == 2 else (len(codes),)
        return Fp8Weight(codes.clone(), layer.take("scales", (torch.float32,), sizes).clone())
    if "alpha" in layer:
        codes = layer.take("codes", (torch.uint8,), ("N", "K/2"))
        _, blocks = layer.group_shape(2 * codes.shape[1], NVFP4_BLOCK)
        scales = layer.take("scales", (torch.float8_e4m3fn,), (len(codes), blocks))
        alpha = layer.take("alpha", (torch.float32,), (len(codes),))
        return Nvfp4Weight(codes.clone(), scales.clone(), alpha.clone())
    if layer["scales"].dtype == torch.uint8:
        return _mxfp4_weight(layer, "codes", "scales")
    codes = layer.words("codes", "N", "K/8")
    inputs = 8 * codes.shape[1]
    group_size = int(layer.take("_extra_state", (torch.int64,), ()))
    shape = len(codes), layer.group_shape(inputs, group_size)[1]
    scales = layer.take("scales", FLOATS, shape)
    zeros = layer.take("zeros", (torch.int8,), shape).clone() if "zeros" in layer else None
    order = layer.words("x_perm", inputs).clone() if "x_perm" in layer else None
    return Int4Weight(codes.clone(), scales.clone(), zeros, group_size, order)


_CONVERTERS: dict[str, Callable[[_Layer, Scheme], Packed]] = {
    "gptq": _from_gptq,
    "gptq_v2": _from_gptq,
    "awq": _from_awq,
    "pack-quantized": _from_pack_quantized,
    "nvfp4-pack-quantized": _from_nvfp4_pack_quantized,
    "modelopt": _from_modelopt,
    "mxfp4": _from_mxfp4_pack_quantized,
}
