"""Conversions between 4-bit and 16-bit matrices. Their traffic counts what they write too."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from benchmark.cases.gemv import FP4_BLOCK, Int4, Nvfp4, dequantize_fp4, dequantize_int4


@dataclass(frozen=True, kw_only=True)
class Dequantize(Case):
    layer: Int4 | Nvfp4  # whose weights are converted

    @property
    def bytes_moved(self) -> int:
        return self.layer.weight_bytes + self.layer.n * self.layer.k * self.layer.dtype.itemsize

    def make_inputs(self, generator: torch.Generator) -> Any:
        weights = self.layer.make_weights(generator)
        return weights.weight, weights.scales

    def reference(self, inputs: Any) -> Tensor:
        if isinstance(self.layer, Int4):
            return dequantize_int4(*inputs)
        return dequantize_fp4(*inputs)


@dataclass(frozen=True, kw_only=True)
class QuantizeFp4(Case):
    rows: int
    k: int

    @property
    def bytes_moved(self) -> int:
        return self.rows * (2 * self.k + self.k // 2 + self.k // FP4_BLOCK)

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        return normal(generator, self.rows, self.k, dtype=torch.bfloat16)

    def reference(self, inputs: Tensor) -> Tensor:
        return inputs.float()

    def error(self, result: tuple[Tensor, Tensor], expected: Tensor) -> float:
        return super().error(dequantize_fp4(*result), expected)


N, K = 28672, 4096
SUITES = [
    Suite(
        "conversion",
        f"Conversions of a {N}x{K} matrix",
        [
            Dequantize(name="dequantize_int4", layer=Int4(n=N, k=K)),
            Dequantize(name="dequantize_fp4", layer=Nvfp4(n=N, k=K)),
            QuantizeFp4(name="quantize_fp4", rows=N, k=K),
        ],
        ("decodeops",),
    )
]
