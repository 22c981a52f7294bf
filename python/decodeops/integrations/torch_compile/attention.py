"""`scaled_dot_product_attention` of one query becomes `flash_decode`."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from decodeops.integrations.torch_compile._graph import Site, example, match
from decodeops.reference.attention import MAX_HEAD_SIZE, MAX_LENGTH_TIMES_REQUESTS

_MAX_REQUESTS, _MAX_HEADS = 65536, 65535
_MAX_FP32_HEAD_SIZE = 256  # Larger ones do not fit the shared memory of every GPU
_ROW_ALIGNMENT = 16

aten = torch.ops.aten


def replace(site: Site) -> Node | None:
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    if not (call := match(site.root, "scaled_dot_product_attention", "query", "key", "value", **options)):
        return None
    query, key, value, mask, dropout, is_causal, scale, _ = call
    q, k, v = site.operands(query, key, value)
    site.require(q.dim() == k.dim() == v.dim() == 4, "not [batch, heads, tokens, head size]")
    site.require(q.shape[2] == 1, "more than one query")
    site.require(mask is None, "there is a mask")
    # torch aligns that mask with the first key, so a single query sees no other.
    site.require(example(is_causal) is False, "is_causal")
    site.require(site.number(dropout, "dropout_p") == 0, "dropout")
    site.require(q.dtype == k.dtype == v.dtype == example(site.root).dtype, "mixed dtypes")
    _require_shapes(site, q, k, v)
    _require_aligned_rows(site, k)
    _require_aligned_rows(site, v)
    if scale is not None:
        scale = site.number(scale, "scale")
        site.require(abs(scale) <= torch.finfo(torch.float32).max, "scale is not finite")

    results = site.emit(
        torch.ops.decodeops.flash_decode.default,
        site.emit(aten.select.int, query, 2, 0),
        site.emit(aten.transpose.int, key, 1, 2),
        site.emit(aten.transpose.int, value, 1, 2),
        None,
        scale,
    )
    return site.emit(aten.unsqueeze.default, site.emit(operator.getitem, results, 0), 2)


def _require_shapes(site: Site, q: Tensor, k: Tensor, v: Tensor) -> None:
    requests, heads, _, head_size = q.shape
    for k_size, v_size in zip(k.shape, v.shape, strict=True):
        site.require(k_size == v_size, "K and V differ in shape")
    site.require(k.shape[0] == requests, "the batch is broadcast")
    site.require(k.shape[1] > 0, "no heads")
    # torch has accepted the call, so fewer KV heads mean enable_gqa, or one that is broadcast to that effect.
    site.require(heads >= k.shape[1], "the query is broadcast")

    largest_head = _MAX_FP32_HEAD_SIZE if q.dtype == torch.float32 else MAX_HEAD_SIZE
    for condition in (head_size > 0, head_size % 8 == 0, head_size <= largest_head):
        site.require(condition, "the head size is not supported")
    tokens = requests * k.shape[2]
    for condition in (requests <= _MAX_REQUESTS, heads <= _MAX_HEADS, tokens <= MAX_LENGTH_TIMES_REQUESTS):
        site.require(condition, "too large")


def _require_aligned_rows(site: Site, cache: Tensor) -> None:
    """The op never copies a cache. If a later call's input starts off a boundary, Inductor copies it."""
    reason = "the rows of K or V are not dense and 16-byte aligned"
    site.require(cache.stride(3) == 1, reason)
    for elements in (cache.storage_offset(), *cache.stride()[:3]):
        site.require(elements % (_ROW_ALIGNMENT // cache.element_size()) == 0, reason)
