"""Choosing tokens from logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal


@dataclass(frozen=True, kw_only=True)
class Argmax(Case):
    rows: int
    vocabulary: int = 151936

    @property
    def bytes_moved(self) -> int:
        return 4 * self.rows * self.vocabulary

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        return normal(generator, self.rows, self.vocabulary, dtype=torch.float32)

    def reference(self, inputs: Tensor) -> Tensor:
        return inputs.max(dim=-1).indices

    def error(self, result: Tensor, expected: Tensor) -> float:
        return float((result != expected).any())


SUITES = [
    Suite(
        "argmax",
        "argmax, fp32",
        [Argmax(name="1x151936 from L2", rows=1, from_l2=True), Argmax(name="64x151936", rows=64)],
        ("floor", "decodeops", "torch"),
    )
]
