"""The indexer of DeepSeek-V3.2, from its queries to the indices of each request's best keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from decodeops import reference

HEADS, HEAD_SIZE, PAGE_SIZE, KEY_BYTES, TOP_K = 64, 128, 64, 132, 2048
BATCHES = (1, 16, 64, 256)


class IndexerInputs(NamedTuple):
    q: Tensor
    weights: Tensor
    cache: Tensor
    block_table: Tensor
    seq_lens: Tensor


@dataclass(frozen=True, kw_only=True)
class Indexer(Case):
    batch: int
    length: int
    columns: int = 131072  # the longest request that the server takes

    @property
    def bytes_moved(self) -> int:
        return self.batch * self.length * KEY_BYTES

    def make_inputs(self, generator: torch.Generator) -> IndexerInputs:
        device, width = generator.device, self.length // PAGE_SIZE
        cache = torch.empty(self.batch * width, PAGE_SIZE * KEY_BYTES, dtype=torch.uint8, device=device)
        for pages in cache.split(2048):
            codes, scales = pages.split([PAGE_SIZE * HEAD_SIZE, PAGE_SIZE * 4], dim=1)
            codes.view(torch.float8_e4m3fn).copy_(normal(generator, *codes.shape, dtype=torch.bfloat16))
            scales.view(torch.float32).uniform_(1, 2, generator=generator)
        table = torch.zeros(self.batch, self.columns // PAGE_SIZE, dtype=torch.int32, device=device)
        table[:, :width] = torch.randperm(len(cache), device=device, generator=generator).view(self.batch, -1)
        q = normal(generator, self.batch, HEADS, HEAD_SIZE, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
        weights = normal(generator, self.batch, HEADS, dtype=torch.float32)
        return IndexerInputs(q, weights, cache, table, table.new_full((self.batch,), self.length))

    def reference(self, inputs: IndexerInputs) -> Tensor:
        logits = inputs.weights.new_empty((self.batch, self.length))
        reference.indexer_logits(logits, *inputs)
        return logits

    def error(self, result: Any, expected: Tensor) -> float:
        """Compares the true logits of the chosen keys, since rounding decides among the last of them."""
        chosen = expected.gather(1, result.long()).sort(descending=True).values
        return super().error(chosen, expected.topk(TOP_K).values)


SUITES = [
    Suite(
        f"indexer-{length // 1000}k",
        f"Indexer and top-k, {length:,} keys",
        [Indexer(name=f"batch {batch}", batch=batch, length=length) for batch in BATCHES],
        ("decodeops", "deepgemm"),
    )
    for length in (8000, 128000)
]
