"""decodeops' sparse latent attention."""

from collections.abc import Iterator

from torch import Tensor

import decodeops
from benchmark.cases.latent import split
from benchmark.cases.sparse_latent import SM_SCALE, SparseInputs, SparseLatent
from benchmark.contenders import Call


def default(case: SparseLatent, inputs: SparseInputs) -> Iterator[Call]:
    def run(q: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
        return decodeops.sparse_mla_decode(*split(q), cache, slots, SM_SCALE)[0]

    yield Call(run, inputs, bytes_read=case.bytes_moved)
