"""The product of one matrix, of 4 or 16 bits, with rows of activations."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, integers, normal

FP4_BLOCK = 16
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
W4A8_ROW_SCALE = 1 / 1024

# Keeps what is made of a layer's four matrices for all its numbers of rows.
once_per_layer = functools.lru_cache(maxsize=4)


def random_fp4(generator: torch.Generator, *shape: int, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Packed codes, and their blocks' scales between `low` and `high`."""
    *rows, k = shape
    scales = torch.empty((*rows, k // FP4_BLOCK), device=generator.device).uniform_(
        low, high, generator=generator
    )
    return integers(generator, 0, 256, *rows, k // 2, dtype=torch.uint8), scales.to(torch.float8_e4m3fn)


def random_bytes(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> Tensor:
    """Normal values in FP8 or INT8."""
    return normal(generator, *shape, dtype=torch.bfloat16).mul_(32).clamp_(-127, 127).to(dtype)


def random_scales(generator: torch.Generator, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return (1 + normal(generator, *shape, dtype=dtype).abs()) / 256


def nibbles(packed: Tensor) -> Tensor:
    pairs = packed.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def unsigned_int4(weight: Tensor) -> Tensor:
    """Each code plus 8, as the peers hold them."""
    return (weight.view(torch.uint8) ^ 0x88).view(torch.int32)


def dequantize_int4(weight: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    codes = nibbles(unsigned_int4(weight)).view(*scales.shape, -1).float()
    return codes.sub_(8 if zeros is None else 8 + zeros[..., None]).mul_(scales[..., None]).flatten(-2)


def dequantize_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
    values = torch.cat((magnitudes, -magnitudes))
    pairs = values[nibbles(torch.arange(256, dtype=torch.uint8, device=codes.device)[:, None]).int()]
    blocks = pairs.view(torch.int64)[:, 0].index_select(0, codes.flatten().int()).view(torch.float32)
    return blocks.view(*scales.shape, -1).mul_(scales.float()[..., None]).flatten(-2)


@dataclass(frozen=True, eq=False)  # hashed by identity, so that adapters can keep what they make of it
class Weights:
    """A matrix in decodeops' layout."""

    weight: Tensor
    scales: Any = None
    zeros: Tensor | None = None
    alpha: Any = None
    x_perm: Tensor | None = None


class LinearInputs(NamedTuple):
    weights: Weights
    x: Tensor  # [m, k]
    x_scales: Any = None


@dataclass(frozen=True, kw_only=True)
class Linear(Case):
    """`dtype` is that of the result, and of x unless x is quantised."""

    n: int
    k: int
    m: int = 0
    dtype: torch.dtype = torch.bfloat16
    batch_invariant: bool = False

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    @property
    def x_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def bytes_moved(self) -> int:
        return self.weight_bytes + self.m * (self.k * self.x_dtype.itemsize + self.n * self.dtype.itemsize)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def shared(self) -> "Linear":
        return replace(self, m=0)

    @abstractmethod
    def make_weights(self, generator: torch.Generator) -> Weights: ...

    @abstractmethod
    def matrix(self, weights: Weights) -> Tensor:
        """The weights' values, in fp32."""

    def make_x(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        return normal(generator, self.m, self.k, dtype=self.dtype), None

    def x_values(self, inputs: LinearInputs) -> Tensor:
        return inputs.x.float()

    def make_inputs(self, generator: torch.Generator) -> LinearInputs:
        return LinearInputs(_weights(self.shared, generator.device), *self.make_x(generator))

    def reference(self, inputs: LinearInputs) -> Tensor:
        return self.x_values(inputs) @ _matrix(self.shared, inputs.weights).T


@once_per_layer
def _weights(case: Linear, device: torch.device) -> Weights:
    return case.make_weights(torch.Generator(device).manual_seed(1))


@once_per_layer
def _matrix(case: Linear, weights: Weights) -> Tensor:
    return case.matrix(weights)


@dataclass(frozen=True, kw_only=True)
class Unquantized(Linear):
    @property
    def weight_bytes(self) -> int:
        return self.n * self.k * self.dtype.itemsize

    def make_weights(self, generator: torch.Generator) -> Weights:
        return Weights(normal(generator, self.n, self.k, dtype=self.dtype).div_(32))

    def matrix(self, weights: Weights) -> Tensor:
        return weights.weight.float()


@dataclass(frozen=True, kw_only=True)
class Int4(Linear):
    group_size: int = 128
    has_zeros: bool = False
    has_x_perm: bool = False

    @property
    def weight_bytes(self) -> int:
        weights = self.n * self.k
        return weights // 2 + weights // self.group_size * (2 + self.has_zeros)

    def make_weights(self, generator: torch.Generator) -> Weights:
        groups = (self.n, self.k // self.group_size)
        x_perm = torch.randperm(self.k, device=generator.device, generator=generator).int()
        return Weights(
            integers(generator, 0, 256, self.n, self.k // 2, dtype=torch.uint8).view(torch.int32),
            random_scales(
                generator, *groups, dtype=torch.bfloat16 if self.dtype.itemsize > 2 else self.dtype
            ),
            zeros=integers(generator, -8, 8, *groups, dtype=torch.int8) if self.has_zeros else None,
            x_perm=x_perm if self.has_x_perm else None,
        )

    def matrix(self, weights: Weights) -> Tensor:
        return dequantize_int4(weights.weight, weights.scales, weights.zeros)

    def x_values(self, inputs: LinearInputs) -> Tensor:
        x_perm = inputs.weights.x_perm
        return inputs.x.float() if x_perm is None else inputs.x.float()[:, x_perm]


@dataclass(frozen=True, kw_only=True)
class W4a8(Int4):
    """An INT8 x with a scale for each row. The weights' scales are whole steps, as QServe needs."""

    @property
    def x_dtype(self) -> torch.dtype:
        return torch.int8

    @property
    def is_eight_bit(self) -> bool:
        return True

    def make_weights(self, generator: torch.Generator) -> Weights:
        weights = super().make_weights(generator)
        steps = integers(generator, 1, 15, *weights.scales.shape, dtype=torch.int8)
        return replace(weights, scales=steps.to(self.dtype) * W4A8_ROW_SCALE)

    def make_x(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return random_bytes(generator, self.m, self.k, dtype=torch.int8), random_scales(generator, self.m, 1)

    def x_values(self, inputs: LinearInputs) -> Tensor:
        return inputs.x * inputs.x_scales


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Linear):
    @property
    def weight_bytes(self) -> int:
        return self.n * (self.k // 2 + self.k // FP4_BLOCK)

    def make_weights(self, generator: torch.Generator) -> Weights:
        # As in a checkpoint, the block scales reach e4m3's largest value and alpha brings them back.
        alpha = torch.tensor([0.1 / (6 * 448)], device=generator.device)
        return Weights(*random_fp4(generator, self.n, self.k, low=32, high=448), alpha=alpha)

    def matrix(self, weights: Weights) -> Tensor:
        return dequantize_fp4(weights.weight, weights.scales).mul_(weights.alpha)


@dataclass(frozen=True, kw_only=True)
class Mxfp4(Linear):
    @property
    def weight_bytes(self) -> int:
        return self.n * (self.k // 2 + self.k // 32)

    def make_weights(self, generator: torch.Generator) -> Weights:
        codes = integers(generator, 0, 256, self.n, self.k // 2, dtype=torch.uint8)
        return Weights(codes, integers(generator, 119, 123, self.n, self.k // 32, dtype=torch.uint8))

    def matrix(self, weights: Weights) -> Tensor:
        return dequantize_fp4(weights.weight, weights.scales.view(torch.float8_e8m0fnu))
