"""decodeops' routing ops."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import decodeops
from benchmark.case import Case
from benchmark.cases.moe import TOP_K, Align, Combine, Permute, Route
from benchmark.contenders import Call


def default(case: Case, inputs: Any) -> Iterator[Call]:
    match case:
        case Route():
            logits, bias = inputs
            yield Call(partial(decodeops.moe_route, top_k=TOP_K, bias=bias, **case.options), (logits,))
        case Align():
            align = partial(decodeops.moe_align, num_experts=case.layer.experts, block_size=case.block_size)
            yield Call(lambda ids: align(ids)[2 if case.block_size == 1 else 1], (inputs,), tolerance=0)
        case Permute():
            yield Call(partial(decodeops.moe_permute, top_k=TOP_K), (inputs.values, inputs.pairs))
        case Combine():
            yield Call(decodeops.moe_combine, (inputs.values, inputs.weights, inputs.rows))
