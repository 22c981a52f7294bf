"""Puts an engine's linear layers and experts on the GEMVs, in the same way for vLLM and SGLang.

The engine's own config and methods create, shard and load each layer. The one step that changes is the last,
where the engine would repack the checkpoint's tensors for its kernel. A 4-bit layer is converted instead, and
one that the GEMVs cannot run simply takes that step after all. FP8 and 16-bit layers take it, and then share
their weights with our kernels.

A layer that we run gets the attribute `decodeops`, which holds our side of it. Any other gets `left_because`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from decodeops.formats.schemes import Config, read_fp8_activations, read_scheme
from decodeops.integrations._fallback import log_fallback
from decodeops.integrations._packed import PackedMethod
from decodeops.integrations._shards import GLOBAL_SCALES
from decodeops.integrations._shared_weights import FP8, share_float_linear, share_fp8_linear
from decodeops.integrations._switch import is_switched_on
from decodeops.reference.codes import Quantization

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Engine(NamedTuple):
    """What differs between the engines. The functions for experts may raise ValueError."""

    linear_class: type[Any]
    experts_class: type[Any]
    # Takes a layer, quantize_x and batch_invariant
    share_experts: Callable[[Any, Quantization | None, bool], Any]
    # Takes a layer, the config, the name of one expert's matrix and batch_invariant
    pack_experts: Callable[[Any, Config, str, bool], Any]
    prefer_triton: Callable[[Any], None]  # For 16-bit experts that have not been processed
    is_deterministic: Callable[[], bool]
    is_offloading: Callable[[], bool]


def take_over_model(model: Any, config: Config, quant_config: Any, engine: Engine) -> None:
    """Between making a model and processing its weights. `config` is the checkpoint's."""
    for name, layer in model.named_modules():
        if isinstance(layer, (engine.linear_class, engine.experts_class)):
            prefix = getattr(layer, "layer_name", None) or name  # vLLM's experts lie one module deeper
            take_over_layer(layer, layer.quant_method, prefix, config, quant_config, engine)


def take_over_layer(layer: Any, method: Any, name: str, config: Config, stock: Any, engine: Engine) -> None:
    """`stock` is the engine's quantisation config, or None."""
    kind, is_experts = type(method).__name__, isinstance(layer, engine.experts_class)
    if method is None or "KVCache" in kind or ("Unquantized" in kind and not is_experts):
        return
    if not is_experts and not isinstance(layer, engine.linear_class):
        _leave(layer, name, f"{type(layer).__name__} is not a linear layer")
    elif engine.is_offloading():  # The engines move the parameters that they made, and no others
        _leave(layer, "the weights", "offloading them to the CPU is not supported")
    elif not isinstance(process := method.process_weights_after_loading, _FinishLoading):
        if type(stock).__name__ == "ModelOptMixedPrecisionConfig":
            # Its list has the checkpoint's names, not the engine's. A layer's tensors tell FP8 from NVFP4.
            config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        # A config knows a fused layer only by its parts.
        parent, dot, own = name.rpartition(".")
        parts = (getattr(stock, "packed_modules_mapping", None) or {}).get(own, [own])
        names = [f"{name}.0.down_proj"] if is_experts else [parent + dot + part for part in parts]
        method.process_weights_after_loading = _FinishLoading(process, name, names, config, engine)
        if _is_nvfp4(config, names[0]):  # Or a model of vLLM's may plan, as it is made, to pass it FP4
            layer.requires_unquantized_input = True


def _modelopt_activations(layer: Any) -> Quantization | None:
    if getattr(layer, "input_scale", None) is not None:
        return "tensor"
    if getattr(layer, "fp8_weight_only", False):
        return None
    return "group" if getattr(layer, "weight_block_size", None) else "row"


def _is_nvfp4(config: Config, name: str) -> bool:
    try:
        return read_scheme(config, name).layout in GLOBAL_SCALES
    except ValueError:
        return False


def may_be_packed(layer: Any) -> bool:
    """Of any module, before its weights are processed."""
    process = getattr(getattr(layer, "quant_method", None), "process_weights_after_loading", None)
    dtypes = {each.dtype for each in layer.parameters(recurse=False)}
    return isinstance(process, _FinishLoading) and bool(dtypes & {torch.int32, torch.uint8})


def share_floats(model: Any, engine: Engine) -> None:
    """Takes the small batches of a loaded model's 16-bit linear layers."""
    for name, layer in model.named_modules():
        if is_linear(layer, engine) and "Unquantized" in type(layer.quant_method).__name__:
            share_float(layer, name, engine)


def is_linear(layer: Any, engine: Engine) -> bool:
    """The engines also keep the weights of short convolutions in such layers."""
    return isinstance(layer, engine.linear_class) and getattr(getattr(layer, "weight", None), "ndim", 2) < 3


def share_float(layer: Any, name: str, engine: Engine) -> None:
    try:
        if engine.is_deterministic() or engine.is_offloading():
            raise ValueError("16-bit weights that are batch-invariant or offloaded are not supported")
        layer.decodeops = share_float_linear(layer)
    except ValueError as reason:
        _leave(layer, name, reason)


def _leave(layer: Any, what: str, reason: object) -> None:
    layer.left_because = what, str(reason)
    if not is_switched_on():  # Or else the report says it
        log_fallback(what, reason)


@dataclass
class _FinishLoading:
    """Stands in for `process_weights_after_loading` on a layer's method."""

    stock: Callable[[Any], None]
    name: str
    names: list[str]  # The checkpoint's
    config: Config
    engine: Engine

    def __call__(self, layer: Any) -> None:
        is_experts = isinstance(layer, self.engine.experts_class)
        weight = getattr(layer, "w13_weight" if is_experts else "weight", None)
        if weight is not None and (weight.dtype == FP8 or (is_experts and weight.dtype in _FLOATS)):
            loaded = weight.data
            if weight.dtype in _FLOATS:
                self.engine.prefer_triton(layer)
            self.stock(layer)
            self._attempt(layer, lambda invariant: self._share(layer, loaded, invariant))
        elif not self._attempt(layer, lambda invariant: self._pack(layer, weight, invariant)):
            self.stock(layer)

    def _attempt(self, layer: Any, take: Callable[[bool], Any]) -> bool:
        try:
            layer.decodeops = take(self.engine.is_deterministic())
        except ValueError as reason:
            _leave(layer, self.name, reason)
            return False
        return True

    def _share(self, layer: Any, loaded: torch.Tensor, batch_invariant: bool) -> Any:
        quantize_x = read_fp8_activations(self.config, self.names[0])
        if isinstance(layer, self.engine.experts_class):
            return self.engine.share_experts(layer, quantize_x, batch_invariant)
        if "ModelOpt" in type(layer.quant_method).__name__:  # Its config does not say, but its layers do
            quantize_x = _modelopt_activations(layer)
        return share_fp8_linear(layer, loaded, quantize_x, batch_invariant)

    def _pack(self, layer: Any, weight: torch.Tensor | None, batch_invariant: bool) -> Any:
        if weight is not None and weight.dtype in _FLOATS:
            raise ValueError("weights that the engine quantises while it loads them are not supported")
        if isinstance(layer, self.engine.experts_class):
            return self.engine.pack_experts(layer, self.config, self.names[0], batch_invariant)
        layer.quant_method = PackedMethod(self.config, layer, self.names, batch_invariant)
        layer.requires_unquantized_input = True
        return layer.quant_method
