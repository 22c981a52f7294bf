"""Products with 8-bit weights or 8-bit activations."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, integers, normal
from benchmark.cases.gemv import SHAPES, Linear

BLOCK = 128
E4M3 = torch.float8_e4m3fn


def _codes(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> Tensor:
    return (32 * normal(generator, *shape, dtype=torch.bfloat16)).clamp(-127, 127).to(dtype)


def _scales(generator: torch.Generator, *shape: int) -> Tensor:
    return (1 + normal(generator, *shape, dtype=torch.float32).abs()) / 256


def _values(codes: Tensor, scales: Tensor | None) -> Tensor:
    """`scales` has the rank of the codes."""
    if scales is None:
        return codes.float()
    for dim, size in enumerate(codes.shape):
        if scales.shape[dim] not in (1, size):
            scales = scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return codes.float() * scales


class ScaledInputs(NamedTuple):
    weight: Tensor  # [n, k]
    weight_scales: Tensor  # [1, 1], [n, 1] or [n / 128, k / 128]
    x: Tensor  # [m, k]
    x_scales: Tensor | None  # [1, 1], [m, 1] or [m, k / 128]


class UnscaledSums(NamedTuple):
    """The result of a peer that applies no scales."""

    sums: Tensor
    x_scales: Tensor
    weight_scales: Tensor


@dataclass(frozen=True, kw_only=True)
class Scaled(Linear):
    """`dtype` is that of the result."""

    operands: torch.dtype = E4M3
    scaling: Literal["tensor", "row", "block"] = "row"
    has_float_x: bool = False

    @property
    def bytes_moved(self) -> int:
        return self.n * self.k

    def make_inputs(self, generator: torch.Generator) -> ScaledInputs:
        groups = math.ceil(self.k / BLOCK)
        of_weight, of_x = {
            "tensor": ((1, 1), (1, 1)),
            "row": ((self.n, 1), (self.m, 1)),
            "block": ((math.ceil(self.n / BLOCK), groups), (self.m, groups)),
        }[self.scaling]
        weight = _codes(generator, self.n, self.k, dtype=self.operands), _scales(generator, *of_weight)
        if self.has_float_x:
            return ScaledInputs(*weight, normal(generator, self.m, self.k, dtype=self.dtype), None)
        x = _codes(generator, self.m, self.k, dtype=self.operands)
        return ScaledInputs(*weight, x, _scales(generator, *of_x))

    def matrix(self, inputs: ScaledInputs) -> Tensor:
        return _values(inputs.weight, inputs.weight_scales)

    def reference(self, inputs: ScaledInputs) -> Tensor:
        return _values(inputs.x, inputs.x_scales) @ self.matrix(inputs).T

    def error(self, result: Any, expected: Tensor) -> float:
        if isinstance(result, UnscaledSums):
            result = result.sums * result.x_scales * result.weight_scales.T
        return super().error(result, expected)


@dataclass(frozen=True, kw_only=True)
class Batched(Case):
    """FP8, with one scale for all weights and one for all of x."""

    batch: int
    n: int
    k: int
    m: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def bytes_moved(self) -> int:
        return self.batch * (self.n * self.k + self.m * (self.k + self.n * self.dtype.itemsize))

    def make_inputs(self, generator: torch.Generator) -> ScaledInputs:
        weight, x = (_codes(generator, self.batch, rows, self.k, dtype=E4M3) for rows in (self.n, self.m))
        return ScaledInputs(weight, _scales(generator, 1), x, _scales(generator, 1))

    def reference(self, inputs: Any) -> Tensor:
        return (inputs.x.float() * inputs.x_scales) @ (inputs.weight.float() * inputs.weight_scales).mT


class W4a8Inputs(NamedTuple):
    codes: Tensor  # uint8 [n, k], from 0 to 15
    zeros: Tensor  # int8 [n, groups]
    steps: Tensor  # int8 [n, groups]; 1 where a row is one group
    scales: Tensor  # fp16 [n]
    x: Tensor  # int8 [m, k]
    x_scales: Tensor  # fp16 [m]


@dataclass(frozen=True, kw_only=True)
class W4a8(Linear):
    """In the terms of QServe: w = (code - zero) * step * scale."""

    has_groups: bool
    dtype: torch.dtype = torch.float16

    @property
    def bytes_moved(self) -> int:
        return self.n * (self.k // 2 + 2 * self.has_groups * self.k // BLOCK)

    def make_inputs(self, generator: torch.Generator) -> W4a8Inputs:
        groups = (self.n, self.k // BLOCK if self.has_groups else 1)
        return W4a8Inputs(
            codes=integers(generator, 0, 16, self.n, self.k, dtype=torch.uint8),
            zeros=integers(generator, 6, 10, *groups, dtype=torch.int8),
            steps=integers(generator, 1, 15 if self.has_groups else 2, *groups, dtype=torch.int8),
            scales=_scales(generator, self.n).half(),
            x=_codes(generator, self.m, self.k, dtype=torch.int8),
            x_scales=_scales(generator, self.m).half(),
        )

    def matrix(self, inputs: W4a8Inputs) -> Tensor:
        codes = inputs.codes.view(*inputs.zeros.shape, -1).float()
        levels = (codes - inputs.zeros[..., None]) * inputs.steps[..., None]
        return levels.flatten(1) * inputs.scales[:, None]

    def reference(self, inputs: W4a8Inputs) -> Tensor:
        return (inputs.x.float() * inputs.x_scales[:, None]) @ self.matrix(inputs).T


OURS = ("floor", "decodeops", "decodeops-constant")
GEMMS = ("cublas", "vllm", "sgl-kernel")
LATENT_SHAPES = ((128, 512, 128), (128, 128, 512), (16, 512, 128), (16, 128, 512))  # DeepSeek-V3's heads
# A title, the case's options, the peers and the rows.
KINDS: dict[str, tuple[str, dict[str, Any], tuple[str, ...], tuple[int, ...]]] = {
    "fp8-row": ("FP8, scales by row", {}, GEMMS, (1, 16, 64, 2048)),
    "fp8-tensor": ("FP8, scales by tensor", {"scaling": "tensor"}, ("cublas", "vllm"), (1, 16)),
    "fp8-block": ("FP8, block scales", {"scaling": "block"}, ("cublas", "vllm"), (1, 16, 64, 2048)),
    "int8": ("INT8, scales by row", {"operands": torch.int8}, GEMMS, (1, 16)),
}


def _cases(kind: type[Linear], m: int, **options: Any) -> list[Case]:
    return [kind(name=f"{n}x{k}", n=n, k=k, m=m, spaced=m <= 64, **options) for n, k in SHAPES]


SUITES = [
    *(
        Suite(
            f"{name}-m{m}",
            f"{title}, M = {m}",
            _cases(Scaled, m, **options),
            (*(OURS if m <= 16 else ["decodeops"]), *peers),
            headline=(name, m) == ("fp8-row", 1),
        )
        for name, (title, options, peers, rows) in KINDS.items()
        for m in rows
    ),
    *(
        Suite(
            f"fp8-float-x-m{m}",
            f"FP8 weights, bf16 x, M = {m}",
            _cases(Scaled, m, has_float_x=True),
            ("decodeops",),
            variant_of=f"fp8-row-m{m}",
        )
        for m in (1, 16)
    ),
    Suite(
        "fp8-batched",
        "FP8, a batch of matrices",
        [
            Batched(name=f"{batch}x{n}x{k}, M = {m}", batch=batch, n=n, k=k, m=m)
            for m in (1, 16)
            for batch, n, k in LATENT_SHAPES
        ],
        ("floor", "decodeops", "sgl-kernel"),
    ),
    *(
        Suite(
            f"w4a8-{name}-m{m}",
            f"INT4 by {name}, INT8 x, M = {m}",
            _cases(W4a8, m, has_groups=name == "group"),
            ("decodeops", "sgl-kernel"),
        )
        for name in ("channel", "group")
        for m in (1, 16, 64)
    ),
]
