"""decodeops' latent attention."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import decodeops
from benchmark.cases.attention import AttentionInputs
from benchmark.cases.latent import LatentAttention, split
from benchmark.contenders import Call


def default(case: LatentAttention, inputs: AttentionInputs) -> Iterator[Call]:
    options: dict[str, Any] = {"batch_invariant": case.batch_invariant}
    if case.is_fp8:
        options["kv_scale"] = torch.ones(1, device=inputs.q.device)
    if case.q_len > 1:
        options |= {"q_indptr": inputs.q_indptr, "max_q_len": case.q_len}
    table = None, inputs.block_table

    def run(q: Tensor, cache: Tensor) -> Tensor:
        parts = *split(q), *split(cache[:, :, 0])
        out, _ = decodeops.mla_paged_decode(
            *parts, *table, case.sm_scale, seq_lens=inputs.seq_lens, **options
        )
        return out

    # A server captures its graphs before any request arrives.
    q = inputs.q.to(case.cache_dtype)  # As FlashMLA gets it
    yield Call(run, (q, inputs.k), stand_ins=[(inputs.seq_lens, torch.ones(case.batch))])
