"""decodeops' sparse attention and its lists."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import decodeops
from benchmark.cases.sparse import SparseAttention, SparseIndices
from benchmark.contenders import Call


def default(case: SparseAttention | SparseIndices, inputs: Any) -> Iterator[Call]:
    if isinstance(case, SparseIndices):
        yield Call(partial(decodeops.vertical_slash_indices, max_q_len=case.tokens), inputs)
        return
    *tokens, lists = inputs
    yield Call(
        lambda *args: decodeops.sparse_attention(*args)[0], (*tokens, *lists), case.describe_share(lists)
    )
