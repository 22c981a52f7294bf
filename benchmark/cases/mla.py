"""Latent attention at DeepSeek's shape."""

import math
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
        return 2 * sum(self.lengths) * self.q_len * self.q_heads * (self.head_dim + LATENT_SIZE)

    def make_inputs(self, generator: torch.Generator) -> AttentionInputs:
        inputs = super().make_inputs(generator)
        return inputs._replace(v=inputs.k)

    def reference(self, inputs: AttentionInputs) -> Tensor:
        return super().reference(inputs)[..., :LATENT_SIZE]


def split(joined: Tensor) -> tuple[Tensor, Tensor]:
    """The latent and rotary parts of queries or keys, as views."""
    return joined[..., :LATENT_SIZE], joined[..., LATENT_SIZE:]


def _cases(**options: Any) -> list[LatentAttention]:
    batches = ("1x4k", "16x1k", "64x4k", "trace64")
    return [LatentAttention(name=name, lengths=BATCHES[name], **options) for name in batches]


CONTENDERS = ("floor", "decodeops", "flashinfer", "fa3")
SUITES = [
    Suite(
        "mla-16",
        "Latent attention, 16 heads, bf16, page 64",
        _cases(page_size=64),
        (*CONTENDERS, "decodeops-invariant"),
        headline=True,
    ),
    Suite("mla-16-page1", "Latent attention, 16 heads, bf16, page 1", _cases(page_size=1), CONTENDERS),
    Suite(
        "mla-16-fp8",
        "Latent attention, 16 heads, FP8, page 64",
        _cases(page_size=64, cache_dtype=torch.float8_e4m3fn),
        ("floor", "decodeops", "flashinfer"),
    ),
    Suite(
        "mla-128", "Latent attention, 128 heads, bf16, page 64", _cases(page_size=64, q_heads=128), CONTENDERS
    ),
]
