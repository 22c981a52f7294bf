"""Vertical-and-slash sparse attention over one causal prompt, in bf16.

The pattern has the parts that MInference finds in trained heads: sinks and scattered verticals, a local
window, and bands of slashes that thin out with distance. It is drawn at random, not taken from a model.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from decodeops import reference
from decodeops.reference.sparse import BLOCK_KEYS, GROUP_QUERIES, Lists

DTYPE = torch.bfloat16
Q_HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 128
VERTICALS, SINKS = 1000, 30
WINDOW = 512
BAND_WIDTH, BAND_SLASHES = 48, 16
CHECKED_QUERY_STEP = 257  # prime, so that the checked queries take every place in a group


class Pattern(NamedTuple):
    verticals: Tensor
    slashes: Tensor
    q_lens: Tensor
    kv_lens: Tensor


class SparseInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    lists: Lists


class Dense(NamedTuple):
    """Marks an output that attended to every earlier key, and is to be checked as such."""

    out: Tensor


@dataclass(frozen=True, kw_only=True)
class _Prompt(Case):
    tokens: int
    bands: int

    @property
    def groups(self) -> int:
        return self.tokens // GROUP_QUERIES

    def pattern(self, device: torch.device) -> Pattern:
        generator = torch.Generator().manual_seed(0)  # on the CPU, so that every GPU gets the same share

        def distinct(count: int, low: int, high: int) -> Tensor:
            return low + torch.randperm(high - low, generator=generator)[:count]

        def verticals() -> Tensor:
            return torch.cat([torch.arange(SINKS), distinct(VERTICALS - SINKS, SINKS, self.tokens)])

        def slashes() -> Tensor:
            starts = WINDOW + (self.tokens - WINDOW) * torch.rand(self.bands, generator=generator) ** 2
            bands = [distinct(BAND_SLASHES, start, start + BAND_WIDTH) for start in starts.int().tolist()]
            return torch.cat([torch.arange(WINDOW), *bands])

        length = torch.tensor([self.tokens])
        ascending = torch.stack([verticals() for _ in range(Q_HEADS)]).sort().values
        descending = torch.stack([slashes() for _ in range(Q_HEADS)]).sort(descending=True).values
        return Pattern(
            *(x.to(device, torch.int32) for x in (ascending[None], descending[None], length, length))
        )


@dataclass(frozen=True, kw_only=True)
class SparseIndices(_Prompt):
    @property
    def bytes_moved(self) -> int:
        return 4 * Q_HEADS * self.groups * (VERTICALS + WINDOW + self.bands * BAND_SLASHES)

    def make_inputs(self, generator: torch.Generator) -> Pattern:
        return self.pattern(generator.device)

    def reference(self, inputs: Pattern) -> Tensor:
        return _side_by_side(reference.vertical_slash_indices(*inputs, self.tokens))

    def error(self, result: Any, expected: Tensor) -> float:
        return float(not torch.equal(_side_by_side(result), expected))


def _side_by_side(lists: Lists) -> Tensor:
    return torch.cat([tensor.view(*lists[0].shape, -1) for tensor in lists], dim=3)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(_Prompt):
    @property
    def bytes_moved(self) -> int:
        return 2 * (Q_HEADS + KV_HEADS) * self.tokens * HEAD_SIZE * DTYPE.itemsize

    @property
    def flops(self) -> int:
        return 4 * Q_HEADS * self.tokens * (WINDOW + self.bands * BLOCK_KEYS) * HEAD_SIZE  # roughly

    def describe_share(self, lists: Lists) -> str:
        """Of the 64 x 64 blocks on or below the diagonal, which are those that dense attention computes."""
        dense = Q_HEADS * self.groups * (self.groups + 1) / 2
        blocks, column_tiles = lists[0].sum().item(), (lists[2] / BLOCK_KEYS).ceil().sum().item()
        return (
            f"{blocks / dense:.1%} of the causal blocks, {(blocks + column_tiles) / dense:.1%} with columns"
        )

    def make_inputs(self, generator: torch.Generator) -> SparseInputs:
        heads = Q_HEADS, KV_HEADS, KV_HEADS
        q, k, v = (normal(generator, 1, self.tokens, count, HEAD_SIZE, dtype=DTYPE) for count in heads)
        return SparseInputs(q, k, v, reference.vertical_slash_indices(*self.pattern(q.device), self.tokens))

    def reference(self, inputs: SparseInputs) -> Tensor:
        """Dense attention for some of the queries: under the lists' mask, and under a causal one alone."""
        keys = torch.arange(self.tokens, device=inputs.q.device)
        queries = keys[::CHECKED_QUERY_STEP]
        block_count, offsets, column_count, columns = (
            x[0, :, queries // GROUP_QUERIES] for x in inputs.lists
        )
        blocks = (offsets[:, :, : int(block_count.max()), None] + keys[:BLOCK_KEYS]).flatten(2)
        listed = keys.new_zeros((Q_HEADS, len(queries), self.tokens + BLOCK_KEYS), dtype=torch.bool)
        for entries, count in (blocks, BLOCK_KEYS * block_count), (columns, column_count):
            is_counted = torch.arange(entries.shape[2], device=keys.device) < count[..., None]
            listed.scatter_(2, entries.long().where(is_counted, self.tokens), True)

        k, v = (
            x[0].transpose(0, 1).float().repeat_interleave(Q_HEADS // KV_HEADS, dim=0) for x in inputs[1:3]
        )
        logits = inputs.q[0, queries].transpose(0, 1).float() @ k.mT / math.sqrt(HEAD_SIZE)
        logits.masked_fill_(keys > queries[:, None], -math.inf)
        dense = logits.softmax(dim=2) @ v
        sparse = logits.masked_fill_(~listed[..., : self.tokens], -math.inf).softmax(dim=2) @ v
        return torch.stack([sparse, dense]).transpose(1, 2)

    def error(self, result: Any, expected: Tensor) -> float:
        out, right = (result.out, expected[1]) if isinstance(result, Dense) else (result, expected[0])
        return super().error(out[0, ::CHECKED_QUERY_STEP], right)


# The number of bands sets the share of the blocks, which the results state as measured.
_PROMPTS: list[dict[str, Any]] = [
    {"name": "64k, 5% of the blocks", "tokens": 65536, "bands": 14},
    {"name": "64k, 10% of the blocks", "tokens": 65536, "bands": 36},
    {"name": "32k, 5% of the blocks", "tokens": 32768, "bands": 3},
    {"name": "128k, 5% of the blocks", "tokens": 131072, "bands": 34},
]
_ATTENTION = [SparseAttention(**prompt) for prompt in _PROMPTS]
_INDICES = [SparseIndices(**prompt, from_l2=True) for prompt in _PROMPTS]

SUITES = [
    Suite("sparse-dense", "sparse_attention, against dense", _ATTENTION, ("decodeops", "cudnn", "sdpa")),
    Suite("sparse-attention", "sparse_attention", _ATTENTION, ("decodeops", "sgl-kernel")),
    Suite("sparse-indices", "vertical_slash_indices", _INDICES, ("decodeops", "sgl-kernel")),
]
