"""Latent attention over 2048 keys for each request, scattered over a cache of twice as many."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from benchmark.cases.indexer import BATCHES, PAGE_SIZE, TOP_K
from benchmark.cases.latent import LATENT_SIZE, ROPE_SIZE, split
from decodeops import reference
from decodeops.reference.indexer import unpack_latents

SM_SCALE, WIDTH, PACKED_BYTES = 192**-0.5, LATENT_SIZE + ROPE_SIZE, 656


class SparseInputs(NamedTuple):
    q: Tensor
    cache: Tensor
    slots: Tensor


@dataclass(frozen=True, kw_only=True)
class SparseLatent(Case):
    batch: int
    heads: int
    is_packed: bool

    @property
    def bytes_moved(self) -> int:
        return self.batch * TOP_K * (PACKED_BYTES if self.is_packed else 2 * WIDTH)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.heads * TOP_K * (WIDTH + LATENT_SIZE)

    def make_inputs(self, generator: torch.Generator) -> SparseInputs:
        cache = normal(generator, 2 * self.batch * TOP_K // PAGE_SIZE, PAGE_SIZE, WIDTH, dtype=torch.bfloat16)
        order = torch.randperm(2 * self.batch * TOP_K, device=cache.device, generator=generator)
        if self.is_packed:
            rows, cache = (
                cache.flatten(0, 1),
                cache.new_empty((*cache.shape[:2], PACKED_BYTES), dtype=torch.uint8),
            )
            reference.append_latent(cache, *split(rows), order)
        q = normal(generator, self.batch, self.heads, WIDTH, dtype=torch.bfloat16)
        return SparseInputs(q, cache, order[::2].int().view(self.batch, TOP_K))

    def reference(self, inputs: SparseInputs) -> Tensor:
        keys = unpack_latents(inputs.cache.flatten(0, 1)[inputs.slots]).float()
        return (SM_SCALE * inputs.q.float() @ keys.mT).softmax(dim=-1) @ split(keys)[0]


def _suite(name: str, title: str, is_packed: bool, *peers: str) -> Suite:
    cases = [
        SparseLatent(
            name=f"{heads} heads, batch {batch}",
            column=f"{heads} heads",
            batch=batch,
            heads=heads,
            is_packed=is_packed,
        )
        for heads in (128, 16)
        for batch in reversed(BATCHES)
    ]
    return Suite(f"sparse-latent-{name}", f"Sparse latent attention, {title}", cases, ("decodeops", *peers))


SUITES = [_suite("fp8", "FP8", True, "flashmla"), _suite("bf16", "bf16", False, "flashmla", "fa3")]
