"""Layers of routed experts, at Qwen3-30B-A3B's shape."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.case import Case, Suite, integers, normal
from benchmark.cases.gemv import FP4_BLOCK, dequantize_fp4, dequantize_int4

GROUP = 128  # of INT4's scales, and the side of FP8's blocks
BYTES_PER_WEIGHT = {
    "bf16": 2,
    "fp8": 1 + 4 / GROUP**2,
    "int4": 1 / 2 + 2 / GROUP,
    "nvfp4": 1 / 2 + 1 / FP4_BLOCK,
}
TOKENS = (1, 16, 64)


class Stack(NamedTuple):
    """A matrix for each expert."""

    weight: Tensor
    scales: Tensor | None = None

    def matrix(self, expert: int) -> Tensor:
        weight = self.weight[expert]
        if self.scales is None:
            return weight.float()
        scales = self.scales[expert]
        if weight.dtype == torch.float8_e4m3fn:
            return weight.float() * scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        return (dequantize_int4 if weight.dtype == torch.int32 else dequantize_fp4)(weight, scales)


def _stack(generator: torch.Generator, kind: str, experts: int, n: int, k: int) -> Stack:
    def scales(size: float, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return (size * (1 + normal(generator, experts, rows, columns, dtype=torch.bfloat16).abs())).to(dtype)

    if kind in ("int4", "nvfp4"):
        codes = integers(generator, 0, 256, experts, n, k // 2, dtype=torch.uint8)
        if kind == "nvfp4":
            return Stack(codes, scales(1 / 64, n, k // FP4_BLOCK, torch.float8_e4m3fn))
        return Stack(codes.view(torch.int32), scales(1 / 256, n, k // GROUP, torch.bfloat16))
    values = normal(generator, experts, n, k, dtype=torch.bfloat16)
    if kind == "bf16":
        return Stack(values.div_(32))
    return Stack(values.to(torch.float8_e4m3fn), scales(1 / 64, n // GROUP, k // GROUP, torch.float32))


@dataclass(frozen=True, kw_only=True)
class Routed(Case):
    """Every token chooses its experts at random, all equally likely."""

    kind: str
    tokens: int
    experts: int = 128
    top_k: int = 8
    hidden: int = 2048
    intermediate: int = 768

    @functools.cached_property
    def choices(self) -> Tensor:
        """int32 [tokens, top_k]. They are drawn on the host, since they decide how many bytes move."""
        scores = torch.rand(self.tokens, self.experts, generator=torch.Generator().manual_seed(0))
        return scores.topk(self.top_k).indices.int()

    @property
    @abstractmethod
    def weights_per_expert(self) -> int: ...

    @property
    def bytes_moved(self) -> int:
        return round(len(self.choices.unique()) * self.weights_per_expert * BYTES_PER_WEIGHT[self.kind])


class LayerInputs(NamedTuple):
    x: Tensor  # [tokens, hidden]
    gate_up: Stack  # [experts, 2 * intermediate, hidden]
    down: Stack  # [experts, hidden, intermediate]
    weights: Tensor  # fp32 [tokens, top_k]
    ids: Tensor


@dataclass(frozen=True, kw_only=True)
class ExpertLayer(Routed):
    """From the router's choices to the weighted sum."""

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.hidden * self.intermediate

    def make_inputs(self, generator: torch.Generator) -> LayerInputs:
        return LayerInputs(
            normal(generator, self.tokens, self.hidden, dtype=torch.bfloat16),
            _stack(generator, self.kind, self.experts, 2 * self.intermediate, self.hidden),
            _stack(generator, self.kind, self.experts, self.hidden, self.intermediate),
            normal(generator, self.tokens, self.top_k, dtype=torch.float32).softmax(dim=-1),
            self.choices.to(generator.device),
        )

    def reference(self, inputs: LayerInputs) -> Tensor:
        x = inputs.x.float()
        out = torch.zeros_like(x)
        for expert in self.choices.unique().tolist():
            gate, up = (x @ inputs.gate_up.matrix(expert).T).chunk(2, dim=-1)
            weights = (inputs.weights * (inputs.ids == expert)).sum(dim=-1, keepdim=True)
            out += weights * (F.silu(gate) * up) @ inputs.down.matrix(expert).T
        return out


class GroupedInputs(NamedTuple):
    x: Tensor  # e4m3 [tokens * top_k, hidden]
    x_scales: Tensor  # fp32 [tokens * top_k, hidden / 128]
    gate_up: Stack
    ids: Tensor  # [tokens * top_k, 1], ascending


@dataclass(frozen=True, kw_only=True)
class GroupedProduct(Routed):
    """A layer's first product alone, with FP8 rows that are already sorted by expert."""

    kind: str = "fp8"

    @property
    def weights_per_expert(self) -> int:
        return 2 * self.hidden * self.intermediate

    def make_inputs(self, generator: torch.Generator) -> GroupedInputs:
        rows = self.tokens * self.top_k
        return GroupedInputs(
            normal(generator, rows, self.hidden, dtype=torch.bfloat16).to(torch.float8_e4m3fn),
            1 + normal(generator, rows, self.hidden // GROUP, dtype=torch.float32).abs(),
            _stack(generator, self.kind, self.experts, 2 * self.intermediate, self.hidden),
            self.choices.flatten().sort().values[:, None].to(generator.device),
        )

    def reference(self, inputs: GroupedInputs) -> Tensor:
        x = inputs.x.float() * inputs.x_scales.repeat_interleave(GROUP, dim=-1)
        experts, counts = (each.tolist() for each in self.choices.unique(return_counts=True))
        groups = zip(experts, x.split(counts), strict=True)
        return torch.cat([rows @ inputs.gate_up.matrix(expert).T for expert, rows in groups])


def _layers(kind: str, title: str, *peers: str, headline: bool = False) -> Suite:
    cases = [ExpertLayer(name=f"t{tokens}", kind=kind, tokens=tokens) for tokens in TOKENS]
    return Suite(
        f"experts-{kind}", f"Expert layer, {title}", cases, ("floor", "decodeops", *peers), headline=headline
    )


SUITES = [
    _layers("bf16", "bf16", "vllm"),
    _layers("fp8", "block-scaled FP8", "vllm", headline=True),
    _layers("int4", "INT4", "vllm", "marlin"),
    _layers("nvfp4", "NVFP4"),
    Suite(
        "experts-grouped-fp8",
        "Grouped product, FP8 x FP8",
        [GroupedProduct(name=f"t{tokens}", tokens=tokens) for tokens in TOKENS],
        ("floor", "decodeops", "sgl-kernel"),
    ),
]
