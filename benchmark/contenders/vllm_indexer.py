"""vLLM 0.26's indexer: DeepGEMM's logits, and the top-k kernel that the engine picks for the batch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmark.cases.indexer import KEY_BYTES, PAGE_SIZE, TOP_K, Indexer, IndexerInputs
from benchmark.contenders import Call
from benchmark.contenders.vllm_scaled import deep_gemm_module

MOST_COOPERATIVE_ROWS = 32


def deepgemm(case: Indexer, inputs: IndexerInputs) -> Iterator[Call]:
    """Its schedule is made once for all layers, and is not timed."""
    module, lengths = deep_gemm_module(), inputs.seq_lens[:, None]
    schedule = module.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, module.get_num_sms())
    workspace = inputs.cache.new_zeros(2**20)

    def run(q: Tensor, weights: Tensor, cache: Tensor) -> Tensor:
        pages, table = cache.view(-1, PAGE_SIZE, 1, KEY_BYTES), inputs.block_table
        logits = module.fp8_fp4_paged_mqa_logits(
            (q[:, None], None), pages, weights, lengths, table, schedule, case.columns, clean_logits=False
        )
        out = table.new_empty((case.batch, TOP_K))
        if case.batch <= MOST_COOPERATIVE_ROWS:
            torch.ops._C.cooperative_topk(logits, lengths, out, workspace, TOP_K, case.length)
        else:
            torch.ops._C.persistent_topk(logits, lengths, out, workspace, TOP_K, case.columns)
        return out

    yield Call(run, inputs[:3])
