"""FP8 linear layers and experts, whose weights our kernels and the engine's both read where they lie.

So the engine keeps the large batches, for which it has real GEMMs, and can still move and reload the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from decodeops import scaled_gemv
from decodeops.formats import UnsupportedScheme
from decodeops.formats._checks import K_MULTIPLE
from decodeops.integrations._fallback import log_fallback
from decodeops.linear import ExpertWeights
from decodeops.reference.codes import SCALE_BLOCK, Quantization
from decodeops.reference.moe import MAX_EXPERTS

# The largest batches that are ours. Beyond them the engines' GEMMs are faster.
LINEAR_TOKENS, EXPERT_TOKENS = 16, 64
FP8 = torch.float8_e4m3fn
_PLAIN_METHODS = ("Fp8LinearMethod", "CompressedTensorsLinearMethod")  # Others may first rotate the input

# A compiled graph holds tensors alone, so its op finds a layer by the address of the weight.
_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()


def is_ours(tokens: int, limit: int, batch_invariant: bool) -> bool:
    """With two kernels, a token's bits would depend on the size of its batch."""
    return batch_invariant or tokens <= limit


def _are_block_scales(scales: Tensor, weight: Tensor) -> bool:
    *experts, outputs, inputs = weight.shape
    return scales.shape == (*experts, -(-outputs // SCALE_BLOCK), -(-inputs // SCALE_BLOCK))


def _check(weight: Tensor, scales: Tensor | None, are_known: bool) -> None:
    if scales is not None and not (are_known and scales.dtype == torch.float32):
        raise UnsupportedScheme(f"{scales.dtype} scales of {list(scales.shape)} are not supported")
    if weight.shape[-1] % K_MULTIPLE:
        raise UnsupportedScheme(f"{weight.shape[-1]} inputs are no multiple of {K_MULTIPLE}")


def read_experts(weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> ExpertWeights:
    """One projection of a rank's experts, as the engines' Triton kernels take it, or UnsupportedScheme."""
    if weight.dtype not in ((torch.float16, torch.bfloat16) if scales is None else (FP8,)):
        raise UnsupportedScheme(f"{weight.dtype} experts are not supported")
    if len(weight) > MAX_EXPERTS:
        raise UnsupportedScheme(f"more than {MAX_EXPERTS} experts are not supported")
    _check(weight, scales, scales is not None and _are_block_scales(scales, weight))
    return ExpertWeights(weight, scales, bias=bias)


def quantization_of_experts(weight: Tensor, quantize_x: Quantization | None) -> Quantization | None:
    """An FP8 checkpoint may leave experts in 16 bits, and `expert_layer` takes no static scales."""
    return quantize_x if weight.dtype == FP8 and quantize_x != "tensor" else None


def share_fp8_linear(
    layer: Any, loaded: Tensor, quantize_x: Quantization | None, batch_invariant: bool
) -> None:
    """Follows the engine's processing of the weight `loaded`, or raises UnsupportedScheme."""
    method = layer.quant_method
    if type(method).__name__ not in _PLAIN_METHODS:
        raise UnsupportedScheme(f"{type(method).__name__} is not supported")
    if layer.weight.data_ptr() != loaded.data_ptr() or sorted(layer.weight.shape) != sorted(loaded.shape):
        raise UnsupportedScheme("the engine's kernel has repacked its weight")
    block = getattr(layer, "weight_block_size", None)
    if block and list(block) != [SCALE_BLOCK] * 2:  # In a small layer, its scales may look like ours
        raise UnsupportedScheme(f"weight_block_size={list(block)} is not supported")
    weight, scales = _read_fp8_linear(layer)
    _check(weight, scales, _are_block_scales(scales, weight) or scales.shape in ((1,), weight.shape[:1]))

    input_scale = getattr(layer, "input_scale", None)
    if quantize_x == "tensor" and (input_scale is None or input_scale.numel() != 1):
        quantize_x = None  # The engine's kernel leaves activations in 16 bits
    if not isinstance(method.apply, Fp8Apply):  # It is, when weights are loaded again
        method.apply = Fp8Apply(method.apply, len(weight), quantize_x, batch_invariant)
    layer.requires_unquantized_input = True  # Or vLLM may quantise it in the kernel before
    _layers[weight.data_ptr()] = layer


def _read_fp8_linear(layer: Any) -> tuple[Tensor, Tensor]:
    weight = layer.weight if layer.weight.stride(1) == 1 else layer.weight.t()
    scales = getattr(layer, "weight_scale_inv", None)  # DeepSeek's name, though they too multiply
    if scales is None:
        scales = layer.weight_scale
    return weight, scales if _are_block_scales(scales, weight) else torch.atleast_1d(scales.squeeze())


@dataclass
class Fp8Apply:
    """Stands in for `apply` on an engine's FP8 linear method."""

    stock: Callable[..., Tensor]
    outputs: int
    quantize_x: Quantization | None
    batch_invariant: bool

    def __call__(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        is_traced = torch.compiler.is_compiling()
        if not isinstance(x, Tensor):
            if not is_traced:
                log_fallback("some FP8 linear layers", "the model quantises their inputs itself")
            return self.stock(layer, x, bias)
        if is_traced:  # Once for all batch sizes
            return _choose_at_run_time(layer.weight, x, bias, self.outputs)
        return self.run(layer, x, bias)

    def run(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        if not is_ours(x.shape[:-1].numel(), LINEAR_TOKENS, self.batch_invariant):
            return self.stock(layer, x, bias)
        weight, scales = _read_fp8_linear(layer)
        x_scales = layer.input_scale if self.quantize_x == "tensor" else None
        return scaled_gemv(
            weight,
            scales,
            x,
            x_scales,
            bias,
            quantize_x=self.quantize_x,
            batch_invariant=self.batch_invariant,
        )


@torch.library.custom_op("decodeops_plugins::fp8_linear", mutates_args=())
def _choose_at_run_time(weight: Tensor, x: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    layer = _layers[weight.data_ptr()]
    return layer.quant_method.apply.run(layer, x.contiguous(), bias).contiguous()


@_choose_at_run_time.register_fake
def _(weight: Tensor, x: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)
