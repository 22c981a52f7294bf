"""sgl-kernel's sparse attention and its lists, through the Python functions that SGLang calls."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from sgl_kernel.sparse_flash_attn import convert_vertical_slash_indexes, sparse_attn_func

from benchmark.cases.sparse import SparseAttention, SparseIndices
from benchmark.contenders import Call
from decodeops.reference.sparse import BLOCK_KEYS, GROUP_QUERIES


def default(case: SparseAttention | SparseIndices, inputs: Any) -> Iterator[Call]:
    if isinstance(case, SparseIndices):
        sizes = {"context_size": case.tokens, "block_size_M": GROUP_QUERIES, "block_size_N": BLOCK_KEYS}
        tensors = inputs.q_lens, inputs.kv_lens, inputs.verticals, inputs.slashes
        yield Call(partial(convert_vertical_slash_indexes, **sizes), tensors)
        return
    *tokens, lists = inputs
    yield Call(partial(sparse_attn_func, causal=True), (*tokens, *lists))
