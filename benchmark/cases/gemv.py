"""Products of 4-bit and 16-bit weights with rows of activations."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, integers, normal

FP4_BLOCK = 16
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _random_codes(generator: torch.Generator, *shape: int) -> Tensor:
    return integers(generator, 0, 256, *shape, dtype=torch.uint8)


def _random_e4m3(generator: torch.Generator, low: float, high: float, *shape: int) -> Tensor:
    values = torch.empty(shape, device=generator.device).uniform_(low, high, generator=generator)
    return values.to(torch.float8_e4m3fn)


def _nibbles(packed: Tensor) -> Tensor:
    pairs = packed.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2).int()


def dequantize_int4(weight: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    codes = ((_nibbles(weight) ^ 8) - 8).view(*scales.shape, -1)
    if zeros is not None:
        codes -= zeros[..., None]
    return (codes * scales[..., None].float()).flatten(-2)


def dequantize_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
    values = torch.cat((magnitudes, -magnitudes))[_nibbles(codes)]
    return values * scales.float().repeat_interleave(FP4_BLOCK, dim=-1)


@dataclass(frozen=True, kw_only=True)
class Linear(Case):
    n: int
    k: int
    m: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @abstractmethod
    def matrix(self, inputs: Any) -> Tensor:
        """The weights' values: fp32 [n, k]."""

    def reference(self, inputs: Any) -> Tensor:
        return inputs.x.float() @ self.matrix(inputs).T


class UnquantizedInputs(NamedTuple):
    weight: Tensor  # [n, k]
    x: Tensor  # [m, k]


@dataclass(frozen=True, kw_only=True)
class Unquantized(Linear):
    @property
    def bytes_moved(self) -> int:
        return self.n * self.k * self.dtype.itemsize

    def make_inputs(self, generator: torch.Generator) -> UnquantizedInputs:
        weight = normal(generator, self.n, self.k, dtype=self.dtype) / 32
        return UnquantizedInputs(weight, normal(generator, self.m, self.k, dtype=self.dtype))

    def matrix(self, inputs: UnquantizedInputs) -> Tensor:
        return inputs.weight.float()


class Int4Inputs(NamedTuple):
    weight: Tensor  # int32 [n, k / 8]
    scales: Tensor  # [n, k / group_size]
    x: Tensor  # [m, k]
    zeros: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Int4(Linear):
    group_size: int = 128
    has_zeros: bool = False

    @property
    def bytes_moved(self) -> int:
        weights = self.n * self.k
        return weights // 2 + weights // self.group_size * (2 + self.has_zeros)

    def make_inputs(self, generator: torch.Generator) -> Int4Inputs:
        groups = (self.n, self.k // self.group_size)
        scale_dtype = torch.bfloat16 if self.dtype == torch.float32 else self.dtype
        return Int4Inputs(
            weight=_random_codes(generator, self.n, self.k // 2).view(torch.int32),
            scales=(1 + normal(generator, *groups, dtype=scale_dtype).abs()) / 256,
            x=normal(generator, self.m, self.k, dtype=self.dtype),
            zeros=integers(generator, -8, 8, *groups, dtype=torch.int8) if self.has_zeros else None,
        )

    def matrix(self, inputs: Int4Inputs) -> Tensor:
        return dequantize_int4(inputs.weight, inputs.scales, inputs.zeros)


class Nvfp4Inputs(NamedTuple):
    weight: Tensor  # uint8 [n, k / 2]
    scales: Tensor  # e4m3 [n, k / 16]
    x: Tensor  # [m, k]
    alpha: Tensor  # fp32 [1]


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Linear):
    @property
    def bytes_moved(self) -> int:
        return self.n * (self.k // 2 + self.k // FP4_BLOCK)

    def make_inputs(self, generator: torch.Generator) -> Nvfp4Inputs:
        # As in a checkpoint, the block scales reach e4m3's largest value and alpha brings them back.
        return Nvfp4Inputs(
            weight=_random_codes(generator, self.n, self.k // 2),
            scales=_random_e4m3(generator, 32, 448, self.n, self.k // FP4_BLOCK),
            x=normal(generator, self.m, self.k, dtype=self.dtype),
            alpha=torch.tensor([0.1 / (6 * 448)], device=generator.device),
        )

    def matrix(self, inputs: Nvfp4Inputs) -> Tensor:
        return inputs.alpha * dequantize_fp4(inputs.weight, inputs.scales)


class Fp4ByFp4Inputs(NamedTuple):
    weight: Tensor  # uint8 [batch, n, k / 2]
    scales: Tensor
    x: Tensor  # uint8 [batch, 1, k / 2]
    x_scales: Tensor


@dataclass(frozen=True, kw_only=True)
class Fp4ByFp4(Case):
    n: int
    k: int
    batch: int

    @property
    def bytes_moved(self) -> int:
        return self.batch * self.n * (self.k // 2 + self.k // FP4_BLOCK)

    def make_inputs(self, generator: torch.Generator) -> Fp4ByFp4Inputs:
        def operand(rows: int) -> tuple[Tensor, Tensor]:
            codes = _random_codes(generator, self.batch, rows, self.k // 2)
            return codes, _random_e4m3(generator, 0.125, 1, self.batch, rows, self.k // FP4_BLOCK)

        return Fp4ByFp4Inputs(*operand(self.n), *operand(1))

    def reference(self, inputs: Fp4ByFp4Inputs) -> Tensor:
        return dequantize_fp4(inputs.x, inputs.x_scales) @ dequantize_fp4(inputs.weight, inputs.scales).mT


SHAPES = ((4864, 896), (4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096), (7168, 16384))
GPU_MODE_SHAPES = ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))
ROWS = (1, 4, 16, 64, 128, 256, 512, 2048)
MAX_MEMORY_BOUND_ROWS = 16  # with 4-bit weights; beyond it the floor says nothing
MAX_STREAMING_ROWS = 64  # beyond it, calls are too long for their overlap to matter
MAX_QUANTIZED_PEER_ROWS = 512  # beyond it, the bar is a product with bf16 weights
BF16_ROWS = (1, 4, 16)  # with more, gemv is cuBLAS
INVARIANT_ROWS = (1, 16, 512)
HEADLINES = ("int4-m1", "int4-m16", "nvfp4-m1")
INT4_VARIANTS: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "zeros": ("INT4 with zero points", {"has_zeros": True}, (1, 16)),
    "fp16": ("INT4, fp16 x", {"dtype": torch.float16}, (1, 16)),
    "group32": ("INT4, group 32", {"group_size": 32}, (1,)),
    "fp32": ("INT4, fp32 x", {"dtype": torch.float32}, (1,)),
}


def _cases(kind: type[Linear], m: int, **options: Any) -> list[Case]:
    spaced = m <= MAX_STREAMING_ROWS
    return [kind(name=f"{n}x{k}", n=n, k=k, m=m, spaced=spaced, **options) for n, k in SHAPES]


def _four_bit_suite(kind: type[Linear], label: str, m: int) -> Suite:
    against_bf16 = m > MAX_QUANTIZED_PEER_ROWS
    takes_part = {
        "floor": m <= MAX_MEMORY_BOUND_ROWS,
        "decodeops": True,
        "decodeops-constant": m <= MAX_STREAMING_ROWS,
        "decodeops-invariant": kind is Int4 and m in INVARIANT_ROWS,
        "marlin": not against_bf16,
        "humming": not against_bf16,
        "torch": kind is Int4 and m <= MAX_STREAMING_ROWS,  # it reads the weights again for every 16 rows
        "cublas": against_bf16,
    }
    name = f"{label.lower()}-m{m}"
    title = f"{label}, M = {m}" + (", against bf16 cuBLAS" if against_bf16 else "")
    contenders = [contender for contender, included in takes_part.items() if included]
    return Suite(name, title, _cases(kind, m), contenders, headline=name in HEADLINES)


SUITES = [
    *(_four_bit_suite(Int4, "INT4", m) for m in ROWS),
    *(
        Suite(
            f"int4-{name}-m{m}",
            f"{title}, M = {m}",
            _cases(Int4, m, **options),
            ("decodeops",),
            variant_of=f"int4-m{m}",
        )
        for name, (title, options, rows) in INT4_VARIANTS.items()
        for m in rows
    ),
    *(_four_bit_suite(Nvfp4, "NVFP4", m) for m in ROWS),
    Suite(
        "fp4xfp4",
        "FP4 x FP4",
        [Fp4ByFp4(name=f"{n}x{k}x{batch}", n=n, k=k, batch=batch) for n, k, batch in GPU_MODE_SHAPES],
        ("floor", "decodeops", "decodeops-constant"),
    ),
    *(
        Suite(
            f"bf16-m{m}",
            f"bf16 weights, M = {m}",
            _cases(Unquantized, m),
            ("floor", "decodeops", "decodeops-constant", "cublas"),
        )
        for m in BF16_ROWS
    ),
]
