"""sgl-kernel 0.4.5's routing ops.

moe_fused_gate, ep_moe_pre_reorder and ep_moe_post_reorder have left it. SGLang 0.5.17 runs Triton kernels in
their place, which are tried too.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sgl_kernel
import torch
from sglang.kernels.ops.moe.ep_moe_kernels import post_reorder_for_cutlass_moe, pre_reorder_for_cutlass_moe
from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate
from torch import Tensor

from benchmark.case import Case
from benchmark.cases.moe import TOP_K, Align, Combine, Permute, Route, Sorted
from benchmark.contenders import Call
from decodeops.reference.moe import most_blocks


def _route(case: Route, logits: Tensor, bias: Tensor | None) -> Iterator[Call]:
    def topk_softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty((case.tokens, TOP_K))
        ids = torch.empty_like(weights, dtype=torch.int32)
        sgl_kernel.topk_softmax(weights, ids, logits, renormalize=True)
        return weights, ids

    gate = partial(
        moe_fused_gate, topk=TOP_K, num_expert_group=case.layer.groups, topk_group=case.layer.top_groups
    )
    if bias is None:
        yield Call(topk_softmax, (logits,), "topk_softmax")
        gate, bias = partial(gate, scoring_func="softmax"), torch.zeros_like(logits[0])
    yield Call(gate, (logits, bias), "Triton")


def _align_block_size(case: Align, ids: Tensor) -> Tensor:
    experts = case.layer.experts + 1  # it counts the id -1 as one
    blocks = most_blocks(case.pairs, experts, case.block_size)
    pairs, *others = (ids.new_empty(size) for size in (blocks * case.block_size, blocks, 1, experts + 1))
    sgl_kernel.moe_align_block_size(ids, experts, case.block_size, pairs, *others, pad_sorted_token_ids=True)
    return pairs


def _prepare_input(case: Align, ids: Tensor) -> Tensor:
    experts, hidden = case.layer.experts, case.layer.hidden
    shapes = (experts + 1,), (experts, 3), (experts, 3), (case.pairs,), (case.pairs,)
    results = [ids.new_empty(shape) for shape in shapes]
    sgl_kernel.prepare_moe_input(ids, *results, experts, hidden, hidden)
    return results[-1]


def _permute(case: Permute, inputs: Sorted) -> Iterator[Call]:
    shape = case.pairs, case.layer.hidden

    def pre_reorder(x: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        out = x.new_empty(shape)
        pre_reorder_for_cutlass_moe(x, out, rows, ids, None, case.layer.experts, TOP_K, *x.shape)
        return out

    shuffle = partial(sgl_kernel.shuffle_rows, output_tensor_shape=shape)
    yield Call(shuffle, (inputs.values, inputs.pairs // TOP_K), "shuffle_rows")
    yield Call(pre_reorder, (inputs.values, inputs.rows, inputs.ids), "Triton")


def _combine(case: Combine, inputs: Sorted) -> Iterator[Call]:
    shape = case.tokens, case.layer.hidden

    def shuffle_mul_sum(y: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        out = y.new_empty(shape)
        sgl_kernel.apply_shuffle_mul_sum(y, out, rows, weights)
        return out

    def post_reorder(y: Tensor, weights: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        out = y.new_empty(shape)
        post_reorder_for_cutlass_moe(y, out, rows, ids, weights, case.layer.experts, TOP_K, *shape, 1.0)
        return out

    y, weights, ids, _, rows = inputs
    yield Call(shuffle_mul_sum, (y, weights.to(y.dtype).flatten(), rows.flatten()), "apply_shuffle_mul_sum")
    yield Call(post_reorder, (y, weights, rows, ids), "Triton")


def default(case: Case, inputs: Any) -> Iterator[Call]:
    match case:
        case Route():
            yield from _route(case, *inputs)
        case Align():
            align = _prepare_input if case.block_size == 1 else _align_block_size
            yield Call(partial(align, case), (inputs,), tolerance=0)
        case Permute():
            yield from _permute(case, inputs)
        case Combine():
            yield from _combine(case, inputs)
