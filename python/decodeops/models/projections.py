"""Turns a checkpoint's tensors into the decoder's linear layers, in 16, 8 or 4 bits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from decodeops import formats
from decodeops.formats.checkpoints import Packed, read_layer
from decodeops.formats.fusion import join_rows
from decodeops.linear.modules import Fp8Linear, layer_for
from decodeops.models.config import Settings
from decodeops.models.layout import Tensors, is_packed
from decodeops.ops.activation import silu_and_mul
from decodeops.ops.gemv import gemv
from decodeops.ops.norm import rmsnorm

Quantizer = Callable[[Tensor], Packed]

QUANTIZERS: dict[str, Quantizer] = {
    "int4": partial(formats.quantize_int4, symmetric=False),  # Zero points save much perplexity
    "nvfp4": formats.quantize_nvfp4,
    "fp8": formats.quantize_fp8,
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

    def forward(self, x: Tensor, **fusions: Any) -> Tensor:
        return gemv(
            self.weight,
            x,
            self.bias,
            out_dtype=self.out_dtype,
            batch_invariant=self.batch_invariant,
            **fusions,
        )


class SideBySide(nn.ModuleList):
    """Layers that read the same inputs, but whose formats or activation orders keep them from fusing."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)


def project(
    layer: nn.Module,
    x: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """A layer with a GEMV's fusions, for x [T, K]. They run apart in a `SideBySide`."""
    if not isinstance(layer, SideBySide):
        layout = {"gate_layout": "stacked"} if gated and isinstance(layer, Fp8Linear) else {}
        return layer(x, norm_weight=norm_weight, norm_eps=norm_eps, gated=gated, residual=residual, **layout)

    out = layer(x if norm_weight is None else rmsnorm(x, norm_weight, norm_eps))
    if gated:
        out = silu_and_mul(out)
    return out if residual is None else out.add_(residual)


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

    def linear(
        self, *layers: str, bias: bool = False, gated: bool = False, out_dtype: torch.dtype | None = None
    ) -> nn.Module:
        """One layer whose outputs are those of all `layers`, in a single GEMV where they allow it.

        With `gated` they are a gate and an up projection, whose rows then alternate, except in FP8.
        `out_dtype` is for a single layer, if it is in 16 bits.
        """
        weights = [self.weight(layer) for layer in layers]
        biases = [self.tensor(f"{layer}.bias") if bias else None for layer in layers]
        fuse: Callable[..., Any] = join_rows if all(map(torch.is_tensor, weights)) else formats.fuse
        gated = gated and not isinstance(weights[0], formats.Fp8Weight)
        try:
            fused = fuse(weights, gated=gated)
        except ValueError:
            return SideBySide(map(self._layer, weights, biases))
        fused_bias = join_rows([each for each in biases if each is not None], gated=gated) if bias else None
        return self._layer(fused, fused_bias, out_dtype)

    def weight(self, layer: str) -> Any:
        """A float matrix, or a packed one."""
        name = self.prefix + layer
        if is_packed(self.tensors, name):
            if self.quantizer is not None:
                raise ValueError(f"{name} is quantised already, so it cannot be quantised at load")
            keys = [key for key in self.tensors if key.startswith(f"{name}.")]
            own = {key: self.tensors[key].to(self.device, copy=True) for key in keys}
            return read_layer(self.quantization or {}, own, name)
        weight = self.tensor(f"{layer}.weight")
        try:
            return weight if self.quantizer is None else self.quantizer(weight)
        except ValueError as error:
            raise ValueError(f"{name} cannot be quantised: {error}") from None

    def _layer(self, weight: Any, bias: Tensor | None, out_dtype: torch.dtype | None = None) -> nn.Module:
        if isinstance(weight, Tensor):
            return FloatLinear(weight, bias, self.batch_invariant, out_dtype)
        return layer_for(weight, bias, batch_invariant=self.batch_invariant)
