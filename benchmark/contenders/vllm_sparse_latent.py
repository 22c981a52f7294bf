"""vLLM 0.26's back ends for sparse latent attention on Hopper: FlashMLA, and for bf16 FlashAttention-3."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.cases.attention import AttentionInputs
from benchmark.cases.indexer import TOP_K
from benchmark.cases.latent import LATENT_SIZE, LatentAttention
from benchmark.cases.sparse_latent import SM_SCALE, WIDTH, SparseInputs, SparseLatent
from benchmark.contenders import Call, vllm_latent


def flashmla(case: SparseLatent, inputs: SparseInputs) -> Iterator[Call]:
    """It takes heads in multiples of 64. Neither padding them nor its schedule is timed."""
    ops, q = torch.ops._flashmla_C, F.pad(inputs.q, (0, 0, 0, -case.heads % 64))

    def decode(q: Tensor, cache: Tensor, slots: Tensor, *schedule: Tensor | None) -> tuple[Tensor, ...]:
        listed = q[:, None], cache[:, :, None], slots[:, None]
        return ops.sparse_decode_fwd(
            *listed, None, None, *schedule, None, None, None, LATENT_SIZE, SM_SCALE, None
        )

    def run(q: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        if case.is_packed:
            return decode(q, cache, slots, *schedule)[0][:, 0, : case.heads]
        listed = q, cache.view(-1, 1, WIDTH), slots[:, None]
        return ops.sparse_prefill_fwd(*listed, SM_SCALE, LATENT_SIZE, None, None, None)[0][:, : case.heads]

    schedule = decode(q, *inputs[1:], None, None)[2:] if case.is_packed else ()
    yield Call(run, (q, *inputs[1:]), bytes_read=case.bytes_moved)


def fa3(case: SparseLatent, inputs: SparseInputs) -> Iterator[Call]:
    """The slots are its table, of pages of one key."""
    dense = LatentAttention(lengths=(TOP_K,) * case.batch, q_heads=case.heads, page_size=1)
    cache, slots = inputs.cache.view(-1, 1, 1, WIDTH), inputs.slots
    q_indptr = torch.arange(case.batch + 1, dtype=torch.int32, device=slots.device)
    table = {"block_table": slots, "seq_lens": slots.new_full((case.batch,), TOP_K), "q_indptr": q_indptr}
    fields: dict[str, Any] = (
        dict.fromkeys(AttentionInputs._fields) | {"q": inputs.q, "k": cache, "v": cache} | table
    )
    for call in vllm_latent.fa3(dense, AttentionInputs(**fields)):
        yield replace(call, bytes_read=case.bytes_moved)
