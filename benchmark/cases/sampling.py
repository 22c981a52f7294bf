"""Choosing tokens from logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmark.case import Case, Suite, integers, normal

VOCABULARY = 151936
SPREADS = {"broad": 1.0, "peaked": 4.0}


@dataclass(frozen=True, kw_only=True)
class Argmax(Case):
    rows: int
    vocabulary: int = VOCABULARY

    @property
    def bytes_moved(self) -> int:
        return 4 * self.rows * self.vocabulary

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        return normal(generator, self.rows, self.vocabulary, dtype=torch.float32)

    def reference(self, inputs: Tensor) -> Tensor:
        return inputs.max(dim=-1).indices

    def error(self, result: Tensor, expected: Tensor) -> float:
        return float((result != expected).any())


@dataclass(frozen=True, kw_only=True)
class Filtered(Case):
    rows: int
    spread: float
    top_k: int | None = None
    top_p: float | None = None
    from_probs: bool = False

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        logits = self.spread * normal(generator, self.rows, VOCABULARY, dtype=torch.float32)
        return logits.softmax(dim=-1) if self.from_probs else logits

    def kept(self, probs: Tensor, slack: float = 0) -> Tensor:
        """Top-p is taken of the whole row, which allows all that either order of the filters does."""
        ordered, order = probs.double().sort(dim=-1, descending=True, stable=True)
        kept = ordered.cumsum(dim=-1) - ordered < (self.top_p or 1) + slack
        kept[:, self.top_k or VOCABULARY :] = False
        return kept.scatter(1, order, kept)


@dataclass(frozen=True, kw_only=True)
class Sample(Filtered):
    """Top-p's time depends on the draw, so an adapter gives each call in the graph other random numbers."""

    @property
    def bytes_moved(self) -> int:
        return 4 * self.rows * VOCABULARY

    def reference(self, inputs: Tensor) -> Tensor:
        return self.kept(inputs if self.from_probs else inputs.softmax(dim=-1), slack=1e-4)

    def error(self, result: Tensor, expected: Tensor) -> float:
        return float(not expected.gather(1, result.long()[:, None]).all())


@dataclass(frozen=True, kw_only=True)
class Renorm(Filtered):
    from_probs: bool = True

    @property
    def bytes_moved(self) -> int:
        return 8 * self.rows * VOCABULARY

    def reference(self, inputs: Tensor) -> Tensor:
        kept = inputs * self.kept(inputs)
        return kept / kept.sum(dim=-1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class Bitmask(Case):
    """Random bits, so that nearly every vector is both read and written."""

    rows: int
    in_place: bool = True

    @property
    def bytes_moved(self) -> int:
        return 8 * self.rows * VOCABULARY

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        bitmask = integers(generator, -(2**31), 2**31 - 1, self.rows, VOCABULARY // 32, dtype=torch.int32)
        return normal(generator, self.rows, VOCABULARY, dtype=torch.float32), bitmask

    def reference(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        logits, bitmask = inputs
        bits = bitmask[:, :, None] >> torch.arange(32, device=bitmask.device) & 1
        return logits.where(bits.flatten(1) == 1, -torch.inf)

    def error(self, result: tuple[Tensor, Tensor], expected: Tensor) -> float:
        return float(not torch.equal(result[0], expected))


def _cases(kind: type[Sample] | type[Renorm], name: str, **filters: Any) -> list[Case]:
    return [
        kind(name=f"{name}, {rows} x {shape}", rows=rows, spread=spread, from_l2=rows == 1, **filters)
        for rows in (1, 16, 64)
        for shape, spread in SPREADS.items()
    ]


SUITES = [
    Suite(
        "argmax",
        "argmax, fp32",
        [Argmax(name="1x151936 from L2", rows=1, from_l2=True), Argmax(name="64x151936", rows=64)],
        ("decodeops", "torch"),
    ),
    Suite(
        "sample",
        "sample, 151936 fp32 logits",
        [
            *_cases(Sample, "top-k 50, top-p 0.9", top_k=50, top_p=0.9),
            *_cases(Sample, "top-p 0.9", top_p=0.9),
            *_cases(Sample, "top-p 0.9 of probabilities", top_p=0.9, from_probs=True),
        ],
        ("decodeops", "flashinfer"),
    ),
    Suite(
        "renorm",
        "renorm_probs, 151936 fp32 probabilities",
        [*_cases(Renorm, "top-k 50", top_k=50), *_cases(Renorm, "top-p 0.9", top_p=0.9)],
        ("decodeops", "flashinfer", "sgl-kernel"),
    ),
    Suite(
        "bitmask",
        "apply_token_bitmask, fp32",
        [Bitmask(name="1x151936 from L2", rows=1, from_l2=True), Bitmask(name="64x151936", rows=64)],
        ("decodeops", "sgl-kernel"),
    ),
]
