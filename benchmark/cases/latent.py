"""Latent attention at DeepSeek's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmark.case import Suite
from benchmark.cases.attention import BATCHES, Attention, AttentionInputs

LATENT_SIZE, ROPE_SIZE = 512, 64


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """One cache of 576 columns, the inputs' `k`, whose first 512 are also the values."""

    q_heads: int = 16
    kv_heads: int = 1
    head_dim: int = LATENT_SIZE + ROPE_SIZE

    @property
    def sm_scale(self) -> float:
        return 1 / math.sqrt(192)  # the head size before absorption

    @property
    def bytes_moved(self) -> int:
        return super().bytes_moved // 2

    @property
    def flops(self) -> int:
        return 2 * self.logits * (self.head_dim + LATENT_SIZE)

    def make_inputs(self, generator: torch.Generator) -> AttentionInputs:
        inputs = super().make_inputs(generator)
        return inputs._replace(v=inputs.k)

    def reference(self, inputs: AttentionInputs) -> Tensor:
        return super().reference(inputs)[..., :LATENT_SIZE]


def split(joined: Tensor) -> tuple[Tensor, Tensor]:
    """The latent and rotary parts of queries or keys, as views."""
    return joined[..., :LATENT_SIZE], joined[..., LATENT_SIZE:]


def _cases(
    heads: Sequence[int] = (16, 32, 128), q_lens: Sequence[int] = (1, 2), page_size: int = 64, **options: Any
) -> list[LatentAttention]:
    return [
        LatentAttention(
            name=f"{q_heads} heads x {q_len}, {batch}",
            column=f"{q_heads} heads x {q_len}",
            lengths=BATCHES[batch],
            q_heads=q_heads,
            q_len=q_len,
            page_size=page_size,
            **options,
        )
        for q_heads in heads
        for q_len in q_lens
        for batch in ("1x4k", "16x1k", "64x4k", "trace64")
    ]


ANY_PAGE_SIZE = ("decodeops", "flashinfer", "fa3")
SUITES = [
    Suite("latent-bf16", "Latent attention, bf16", _cases(), (*ANY_PAGE_SIZE, "flashmla"), headline=True),
    Suite(
        "latent-fp8",
        "Latent attention, FP8",
        _cases(cache_dtype=torch.float8_e4m3fn),
        ("decodeops", "flashmla"),
        headline=True,
    ),
    Suite("latent-page1", "Latent attention, bf16, page 1", _cases([16], [1], page_size=1), ANY_PAGE_SIZE),
    Suite(
        "latent-invariant",
        "Latent attention, bf16, `batch_invariant`",
        _cases([16], [1], batch_invariant=True),
        ("decodeops",),
        variant_of="latent-bf16",
    ),
]
