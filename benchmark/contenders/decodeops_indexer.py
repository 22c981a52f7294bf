"""decodeops' indexer."""

from collections.abc import Iterator

from torch import Tensor

import decodeops
from benchmark.cases.indexer import TOP_K, Indexer, IndexerInputs
from benchmark.contenders import Call


def default(case: Indexer, inputs: IndexerInputs) -> Iterator[Call]:
    def run(q: Tensor, weights: Tensor, cache: Tensor) -> Tensor:
        logits = weights.new_empty((case.batch, case.columns))
        decodeops.indexer_logits(logits, q, weights, cache, inputs.block_table, inputs.seq_lens)
        return decodeops.topk_indices(logits, TOP_K, inputs.seq_lens)

    yield Call(run, inputs[:3])
