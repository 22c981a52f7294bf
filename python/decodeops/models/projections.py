"""Turns a checkpoint's tensors into the decoder's linear layers, in 16 bits or in 4."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from decodeops import formats
from decodeops.linear import Fp4Linear, Int4Linear
from decodeops.models.config import Settings
from decodeops.models.layout import Tensors, is_packed
from decodeops.ops.gemv import gemv

Quantizer = Callable[[Tensor], formats.Int4Weight | formats.Nvfp4Weight]

QUANTIZERS: dict[str, Quantizer] = {
    "int4": partial(formats.quantize_int4, symmetric=False),  # Zero points save much perplexity
    "nvfp4": formats.quantize_nvfp4,
}


def choose_quantizer(quantize: str | Quantizer | None, quantization: Settings | None) -> Quantizer | None:
    if quantize is not None and quantization is not None:
        raise ValueError("the checkpoint is quantised already, so it cannot be quantised at load")
    if quantize is None or callable(quantize):
        return quantize
    if quantize not in QUANTIZERS:
        raise ValueError(f"quantize must be {' or '.join(map(repr, QUANTIZERS))}, got {quantize!r}")
    return QUANTIZERS[quantize]


class FloatLinear(nn.Module):
    """`gemv` as a layer."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, batch_invariant: bool, out_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.batch_invariant, self.out_dtype = batch_invariant, out_dtype

    def forward(self, x: Tensor) -> Tensor:
        # Nothing in a captured step writes a weight. An eager call may follow anything.
        is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return gemv(
            self.weight,
            x,
            self.bias,
            out_dtype=self.out_dtype,
            constant_weights=is_captured,
            batch_invariant=self.batch_invariant,
        )


class SideBySide(nn.ModuleList):
    """Layers that read the same inputs, but whose formats or activation orders keep them from fusing."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)


@dataclass(frozen=True)
class Loader:
    """Copies checked tensors to a device. What it returns shares no memory with them."""

    tensors: Tensors
    prefix: str
    device: torch.device
    dtype: torch.dtype
    quantization: Settings | None
    quantizer: Quantizer | None
    batch_invariant: bool

    def tensor(self, name: str) -> Tensor:
        stored = self.tensors[self.prefix + name].detach()
        return stored.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def linear(self, *layers: str, bias: bool = False) -> nn.Module:
        """One layer whose outputs are those of all `layers`, in a single GEMV where they allow it."""
        weights = [self._weight(layer) for layer in layers]
        biases = [self.tensor(f"{layer}.bias") if bias else None for layer in layers]
        try:
            fused = torch.cat(weights) if all(map(torch.is_tensor, weights)) else formats.fuse(weights)
        except ValueError:
            return SideBySide(map(self._layer, weights, biases))
        return self._layer(fused, torch.cat([each for each in biases if each is not None]) if bias else None)

    def _weight(self, layer: str) -> Any:
        name = self.prefix + layer
        if self.quantization is not None and is_packed(self.tensors, name):
            keys = [key for key in self.tensors if key.startswith(f"{name}.")]
            own = {key: self.tensors[key].to(self.device, copy=True) for key in keys}
            return formats.from_checkpoint(self.quantization, own, name)
        weight = self.tensor(f"{layer}.weight")
        try:
            return weight if self.quantizer is None else self.quantizer(weight)
        except ValueError as error:
            raise ValueError(f"{name} cannot be quantised: {error}") from None

    def _layer(self, weight: Any, bias: Tensor | None) -> nn.Module:
        if isinstance(weight, formats.Int4Weight):
            return Int4Linear.from_packed(weight, bias, batch_invariant=self.batch_invariant)
        if isinstance(weight, formats.Nvfp4Weight):
            return Fp4Linear.from_packed(weight, bias, batch_invariant=self.batch_invariant)
        return FloatLinear(weight, bias, self.batch_invariant)
