"""The product of one matrix, of 8 bits, with rows of activations."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from benchmark.cases.gemv import Linear, LinearInputs, Weights, random_bytes, random_scales

BLOCK = 128
E4M3 = torch.float8_e4m3fn
STATIC_X_SCALE = 1 / 64  # a checkpoint with scales by tensor brings one for x too


def _values(codes: Tensor, scales: Tensor) -> Tensor:
    """The codes are cut evenly into one tile for each scale."""
    rows, columns = scales.shape[-2:]
    tiles = codes.float().unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1))
    return tiles.mul_(scales[..., None, :, None]).view(codes.shape)


class UnscaledSums(NamedTuple):
    """The result of a peer that applies no scales."""

    sums: Tensor
    x_scales: Tensor
    weight_scales: Tensor


@dataclass(frozen=True, kw_only=True)
class Scaled(Linear):
    """Scales are [1, 1], [rows, 1], or [n / 128, k / 128] with [m, k / 128]. A float x has none."""

    operands: torch.dtype = E4M3
    scaling: Literal["tensor", "row", "block"] = "row"
    has_float_x: bool = False

    @property
    def _scale_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return {
            "tensor": ((1, 1), (1, 1)),
            "row": ((self.n, 1), (self.m, 1)),
            "block": ((self.n // BLOCK, self.k // BLOCK), (self.m, self.k // BLOCK)),
        }[self.scaling]

    @property
    def weight_bytes(self) -> int:
        return self.n * self.k

    @property
    def x_dtype(self) -> torch.dtype:
        return self.dtype if self.has_float_x else self.operands

    @property
    def is_eight_bit(self) -> bool:
        return True

    @property
    def shared(self) -> "Scaled":
        return replace(self, m=0, has_float_x=False)

    def make_weights(self, generator: torch.Generator) -> Weights:
        codes = random_bytes(generator, self.n, self.k, dtype=self.operands)
        return Weights(codes, random_scales(generator, *self._scale_shapes[0]) / 8)

    def matrix(self, weights: Weights) -> Tensor:
        return _values(weights.weight, weights.scales)

    def make_x(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        if self.has_float_x:
            return super().make_x(generator)
        codes = random_bytes(generator, self.m, self.k, dtype=self.operands)
        return codes, random_scales(generator, *self._scale_shapes[1])

    def x_values(self, inputs: LinearInputs) -> Tensor:
        return inputs.x.float() if self.has_float_x else _values(inputs.x, inputs.x_scales)

    def error(self, result: Any, expected: Tensor) -> float:
        if isinstance(result, UnscaledSums):
            result = result.sums * result.x_scales * result.weight_scales.T
        return super().error(result, expected)
