"""Products of 4-bit weights with a few rows of activations."""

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


def _dequantize_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
    values = torch.cat((magnitudes, -magnitudes))[_nibbles(codes)]
    return values * scales.float().repeat_interleave(FP4_BLOCK, dim=-1)


class Int4Inputs(NamedTuple):
    weight: Tensor  # int32 [n, k / 8]
    scales: Tensor  # [n, k / group_size]
    x: Tensor  # [m, k]
    zeros: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Int4(Case):
    n: int
    k: int
    m: int
    dtype: torch.dtype = torch.bfloat16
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

    def reference(self, inputs: Int4Inputs) -> Tensor:
        codes = ((_nibbles(inputs.weight) ^ 8) - 8).view(self.n, -1, self.group_size)
        if inputs.zeros is not None:
            codes -= inputs.zeros[..., None]
        weight = codes * inputs.scales[..., None].float()
        return inputs.x.float() @ weight.view(self.n, self.k).T


class Nvfp4Inputs(NamedTuple):
    weight: Tensor  # uint8 [n, k / 2]
    scales: Tensor  # e4m3 [n, k / 16]
    x: Tensor  # [m, k]
    alpha: Tensor  # fp32 [1]


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Case):
    n: int
    k: int
    m: int
    dtype: torch.dtype = torch.bfloat16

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

    def reference(self, inputs: Nvfp4Inputs) -> Tensor:
        return inputs.alpha * (inputs.x.float() @ _dequantize_fp4(inputs.weight, inputs.scales).T)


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
        return _dequantize_fp4(inputs.x, inputs.x_scales) @ _dequantize_fp4(inputs.weight, inputs.scales).mT


SHAPES = ((4864, 896), (4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096), (7168, 16384))
ROWS = (1, 4, 16)
INT4_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "zeros": ("INT4 with zero points", {"has_zeros": True}),
    "group32": ("INT4, group 32", {"group_size": 32}),
    "fp16": ("INT4, fp16 x", {"dtype": torch.float16}),
    "fp32": ("INT4, fp32 x", {"dtype": torch.float32}),
}
GPU_MODE_SHAPES = ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))


def _cases(kind: type[Int4] | type[Nvfp4], **options: Any) -> list[Case]:
    return [kind(name=f"{n}x{k}", n=n, k=k, **options) for n, k in SHAPES]


NO_PEER = ("floor", "decodeops", "decodeops-constant")
PEERS = ("marlin", "humming")
SUITES = [
    *(
        Suite(f"int4-m{m}", f"INT4, M = {m}", _cases(Int4, m=m), (*NO_PEER, *PEERS, "torch"), headline=True)
        for m in ROWS
    ),
    *(
        Suite(f"int4-{name}", f"{title}, M = 1", _cases(Int4, m=1, **options), NO_PEER)
        for name, (title, options) in INT4_VARIANTS.items()
    ),
    *(
        Suite(f"nvfp4-m{m}", f"NVFP4, M = {m}", _cases(Nvfp4, m=m), (*NO_PEER, *PEERS), headline=True)
        for m in ROWS
    ),
    Suite(
        "fp4xfp4",
        "FP4 x FP4",
        [Fp4ByFp4(name=f"{n}x{k}x{batch}", n=n, k=k, batch=batch) for n, k, batch in GPU_MODE_SHAPES],
        NO_PEER,
        headline=True,
    ),
]
