"""FP8 weights, as checkpoints store them and as the decoder runs them. Activations stay in 16 bits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decodeops.formats.fusion import join_rows
from decodeops.models.config import Settings
from decodeops.ops.scaled import scaled_gemv
from decodeops.reference.codes import SCALE_BLOCK

DTYPE = torch.float8_e4m3fn
_SCALES = "weight_scale_inv", "weight_scale"  # Both multiply the codes
TENSORS = "weight", *_SCALES, "input_scale"


class Fp8Weight(NamedTuple):
    weight: Tensor  # [N, K]
    scales: Tensor  # fp32 [N] for rows, or [ceil(N / 128), ceil(K / 128)] for blocks

    @property
    def has_blocks(self) -> bool:
        return self.scales.dim() == self.weight.dim()


def is_described_by(quantization: Settings | None) -> bool:
    """Whether it is the config of transformers' `fp8`, or FP8 by compressed-tensors or ModelOpt."""
    settings = quantization or {}
    method = settings.get("quant_method")
    if method != "compressed-tensors":
        section = settings.get("quantization", settings)
        is_modelopt = isinstance(section, Mapping) and section.get("quant_algo") == "FP8"
        return is_modelopt or (
            method == "fp8" and settings.get("weight_block_size") in (None, [SCALE_BLOCK] * 2)
        )
    is_plain = not settings.get("transform_config") and not settings.get("sparsity_config")
    return is_plain and settings.get("format") in ("float-quantized", "naive-quantized")


def find_scales(tensors: Mapping[str, Tensor], layer: str) -> Tensor:
    """Those of a layer whose weight is [N, K]. It reads no values."""
    weight = tensors.get(f"{layer}.weight")
    if weight is None or weight.dtype != DTYPE:
        raise ValueError(
            f"{layer}.weight must be {DTYPE} by the config, got {None if weight is None else weight.dtype}"
        )
    names = [name for scale in _SCALES if (name := f"{layer}.{scale}") in tensors]
    if len(names) != 1:
        raise ValueError(f"{layer} must have either weight_scale or weight_scale_inv, got {names}")
    scales, rows, blocks = (
        tensors[names[0]],
        len(weight),
        tuple(math.ceil(size / SCALE_BLOCK) for size in weight.shape),
    )
    if scales.numel() != 1 and scales.shape not in ((rows,), (rows, 1), blocks):
        raise ValueError(
            f"{names[0]} must be one value, [{rows}, 1] or {list(blocks)}, got {list(scales.shape)}"
        )
    return scales


def read(tensors: Mapping[str, Tensor], layer: str) -> Fp8Weight:
    weight, scales = tensors[f"{layer}.weight"], find_scales(tensors, layer).float()
    is_by_row = scales.numel() == 1 or scales.shape in ((len(weight),), (len(weight), 1))
    return Fp8Weight(weight, scales.flatten().expand(len(weight)).contiguous() if is_by_row else scales)


def quantize(weight: Tensor) -> Fp8Weight:
    """With a scale for each row."""
    largest = weight.abs().amax(dim=1).float()
    if not largest.isfinite().all():
        raise ValueError("the weight must be finite")
    scales = largest.clamp(min=2.0**-100) / torch.finfo(DTYPE).max
    return Fp8Weight((weight / scales[:, None]).to(DTYPE), scales)


def fuse(parts: Sequence[Any]) -> Fp8Weight:
    """Stacks matrices that read the same inputs. Gates stay ahead of ups, as block scales need."""
    if not all(isinstance(part, Fp8Weight) for part in parts) or len({part.has_blocks for part in parts}) > 1:
        raise ValueError("fuse: parts must all be FP8, with scales of one kind")
    if parts[0].has_blocks and any(len(part.weight) % SCALE_BLOCK for part in parts[:-1]):
        raise ValueError(f"fuse: parts with scales for blocks must have a multiple of {SCALE_BLOCK} rows")
    return Fp8Weight(*(join_rows(tensors, gated=False) for tensors in zip(*parts, strict=True)))


class Fp8Linear(nn.Module):
    """`scaled_gemv` as a layer."""

    weight: Tensor
    scales: Tensor
    bias: Tensor | None

    def __init__(self, packed: Fp8Weight, bias: Tensor | None, batch_invariant: bool) -> None:
        super().__init__()
        for name, tensor in (packed._asdict() | {"bias": bias}).items():
            self.register_buffer(name, tensor)
        self.batch_invariant = batch_invariant

    def forward(self, x: Tensor, **fusions: Any) -> Tensor:
        fusions |= {"gate_layout": "stacked"} if fusions.get("gated") else {}
        return scaled_gemv(
            self.weight, self.scales, x, bias=self.bias, batch_invariant=self.batch_invariant, **fusions
        )
