"""Batches of small matrices, each with its own rows of x."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmark.case import Case, Suite
from benchmark.cases.gemv import FP4_BLOCK, dequantize_fp4, random_bytes, random_fp4, random_scales
from benchmark.cases.scaled import E4M3

GPU_MODE_SHAPES = ((1, 7168, 16384), (8, 4096, 7168), (4, 7168, 2048))
LATENT_SHAPES = ((128, 512, 128), (128, 128, 512), (16, 512, 128), (16, 128, 512))  # DeepSeek-V3's heads


@dataclass(frozen=True, kw_only=True)
class Batch(Case):
    """The inputs are the weights, their scales, x and its scales."""

    batch: int
    n: int
    k: int
    m: int = 1


@dataclass(frozen=True, kw_only=True)
class Fp4Batch(Batch):
    @property
    def bytes_moved(self) -> int:
        return self.batch * self.n * (self.k // 2 + self.k // FP4_BLOCK)

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        weight, x = (
            random_fp4(generator, self.batch, rows, self.k, low=0.125, high=1) for rows in (self.n, self.m)
        )
        return *weight, *x

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return dequantize_fp4(*inputs[2:]) @ dequantize_fp4(*inputs[:2]).mT


@dataclass(frozen=True, kw_only=True)
class Fp8Batch(Batch):
    """One scale serves all weights, and one all of x. The result is bf16."""

    @property
    def bytes_moved(self) -> int:
        return self.batch * (self.n * self.k + self.m * (self.k + 2 * self.n))

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        weight, x = (
            random_bytes(generator, self.batch, rows, self.k, dtype=E4M3) for rows in (self.n, self.m)
        )
        return weight, random_scales(generator, 1), x, random_scales(generator, 1)

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        weight, weight_scale, x, x_scale = inputs
        return (x.float() * x_scale) @ (weight.float() * weight_scale).mT


SUITES = [
    Suite(
        "batched-fp8",
        "FP8, a batch of matrices",
        [
            Fp8Batch(name=f"{batch}x{n}x{k}, M = {m}", batch=batch, n=n, k=k, m=m)
            for m in (1, 16)
            for batch, n, k in LATENT_SHAPES
        ],
        ("decodeops", "sgl-kernel"),
    ),
    Suite(
        "batched-fp4",
        "FP4 x FP4",
        [Fp4Batch(name=f"{batch}x{n}x{k}", batch=batch, n=n, k=k) for batch, n, k in GPU_MODE_SHAPES],
        ("decodeops",),
    ),
]
