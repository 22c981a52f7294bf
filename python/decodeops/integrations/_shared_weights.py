"""FP8 and 16-bit layers, whose weights our kernels and the engine's both read where they lie.

So the engine keeps the large batches, for which it has real GEMMs, and can still move and reload the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from decodeops import gemv, scaled_gemv
from decodeops.formats import UnsupportedScheme
from decodeops.formats._checks import K_MULTIPLE
from decodeops.integrations._fallback import log_fallback
from decodeops.linear import ExpertWeights
from decodeops.reference.codes import SCALE_BLOCK, Quantization
from decodeops.reference.moe import MAX_EXPERTS

# The largest batches that are ours, from an H200. Beyond them the engines' GEMMs are as fast, or faster.
FLOAT_TOKENS, FP8_BLOCK_TOKENS, FP8_ROW_TOKENS, EXPERT_TOKENS = 16, 64, 256, 256
FP8 = torch.float8_e4m3fn
_HALVES = (torch.float16, torch.bfloat16)
# Others may first rotate the input.
_PLAIN_METHODS = (
    "Fp8LinearMethod",
    "CompressedTensorsLinearMethod",
    "ModelOptLinearMethod",
    "ModelOptFp8LinearMethod",
    "ModelOptFp8PcPtLinearMethod",
)
_FLOAT_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")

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
    if weight.dtype not in (_HALVES if scales is None else (FP8,)):
        raise UnsupportedScheme(f"{weight.dtype} experts are not supported")
    if len(weight) > MAX_EXPERTS:
        raise UnsupportedScheme(f"more than {MAX_EXPERTS} experts are not supported")
    if scales is None or _are_block_scales(scales, weight):
        _check(weight, scales, True)
        return ExpertWeights(weight, scales, bias=bias)
    experts, outputs, _ = weight.shape
    _check(weight, scales, scales.shape in ((experts,), (experts, 1, 1), (experts, outputs, 1)))
    return ExpertWeights(weight, alpha=scales.view(experts, -1), bias=bias)


@dataclass
class SharedExperts:
    """A rank's FP8 or 16-bit experts."""

    options: dict[str, Any]  # Of `expert_layer`
    tokens: ClassVar = EXPERT_TOKENS

    def operands(self, layer: Any) -> list[ExpertWeights]:
        return [read_experts(*stack) for stack in loaded_stacks(layer)]


def loaded_stacks(layer: Any) -> list[list[Any]]:
    """The weight, scales and bias of both projections of the experts, by the engines' names for them."""

    def find(stack: str, *keys: str) -> Any:
        tensors = (getattr(layer, f"{stack}_{key}", None) for key in keys)
        return next((tensor for tensor in tensors if tensor is not None), None)

    keys = ["weight"], ["weight_scale_inv", "weight_scale"], ["bias", "weight_bias"]
    return [[find(stack, *each) for each in keys] for stack in ("w13", "w2")]


def quantization_of_experts(layer: Any, quantize_x: Quantization | None) -> dict[str, Any]:
    """Options of `expert_layer`. An FP8 checkpoint may leave experts in 16 bits."""
    if layer.w13_weight.dtype != FP8:
        return {}
    if quantize_x != "tensor":
        return {"quantize_x": quantize_x}
    scales = [getattr(layer, f"{stack}_input_scale", None) for stack in ("w13", "w2")]
    return {"quantize_x": quantize_x, "x_scales": scales} if all(map(_is_static_scale, scales)) else {}


def _is_static_scale(scale: Tensor | None) -> bool:
    """An engine whose kernel leaves activations in 16 bits drops the scale."""
    return scale is not None and scale.numel() == 1


def share_fp8_linear(
    layer: Any, loaded: Tensor, quantize_x: Quantization | None, batch_invariant: bool
) -> "Fp8Apply":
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

    if quantize_x == "tensor" and not _is_static_scale(getattr(layer, "input_scale", None)):
        quantize_x = None
    if not isinstance(method.apply, Fp8Apply):  # It is, when weights are loaded again
        tokens = FP8_BLOCK_TOKENS if _are_block_scales(scales, weight) else FP8_ROW_TOKENS
        method.apply = Fp8Apply(method.apply, len(weight), tokens, quantize_x, batch_invariant)
    layer.requires_unquantized_input = True  # Or vLLM may quantise it in the kernel before
    _layers[weight.data_ptr()] = layer
    return method.apply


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
    tokens: int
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
        if not is_ours(x.shape[:-1].numel(), self.tokens, self.batch_invariant):
            return self.stock(layer, x, bias)
        return self.multiply(layer, x, bias)

    def operands(self, layer: Any) -> ExpertWeights:
        weight, scales = _read_fp8_linear(layer)
        if _are_block_scales(scales, weight):
            return ExpertWeights(weight, scales, bias=layer.bias)
        return ExpertWeights(weight, alpha=scales, bias=layer.bias)

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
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
            **options,
        )


@torch.library.custom_op("decodeops_plugins::fp8_linear", mutates_args=())
def _choose_at_run_time(weight: Tensor, x: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    layer = _layers[weight.data_ptr()]
    return layer.decodeops.run(layer, x.contiguous(), bias).contiguous()


@_choose_at_run_time.register_fake
def _(weight: Tensor, x: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


def share_float_linear(layer: Any) -> "FloatApply":
    """For a loaded linear layer or output head, or UnsupportedScheme."""
    method = layer.quant_method
    if type(method).__name__ not in _FLOAT_METHODS:
        raise UnsupportedScheme(f"{type(method).__name__} is not supported")
    weight = layer.weight
    if weight.dtype not in _HALVES or weight.dim() != 2 or not weight.is_contiguous() or weight.shape[1] % 8:
        raise UnsupportedScheme(f"a {weight.dtype} weight of {list(weight.shape)} is not supported")
    if not isinstance(method.apply, FloatApply):
        method.apply = FloatApply(method.apply)
    return method.apply


@dataclass
class FloatApply:
    """Stands in for `apply` on an engine's method for 16-bit weights."""

    stock: Callable[..., Tensor]
    tokens: ClassVar = FLOAT_TOKENS

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.multiply(layer, x, bias) if self.takes(layer, x) else self.stock(layer, x, bias)

    def takes(self, layer: Any, x: Tensor) -> bool:
        """One trace serves all batch sizes, and there `gemv` hands the large ones to cuBLAS."""
        if not isinstance(x, Tensor) or x.dtype != layer.weight.dtype:
            return False
        return torch.compiler.is_compiling() or x.shape[:-1].numel() <= self.tokens

    def operands(self, layer: Any) -> ExpertWeights:
        return ExpertWeights(layer.weight, bias=layer.bias)

    def multiply(self, layer: Any, x: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        return gemv(layer.weight, x, bias, **options)
