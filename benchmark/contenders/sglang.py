"""sgl-kernel 0.4.5's ops for logits, batches, trees and transfers. Fills before its tree ops are untimed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import sgl_kernel
import torch
from sgl_kernel import kvcacheio
from torch import Tensor

from benchmark.case import Case
from benchmark.cases.batched import Fp8Batch
from benchmark.cases.sampling import Bitmask, Renorm
from benchmark.cases.transfer import WITHIN_GPU, Transfer, TransferInputs
from benchmark.cases.trees import BuildTree, Packbits, Search, VerifyGreedy, VerifySampling
from benchmark.contenders import Call, RefusedError, returning, returning_arguments
from decodeops import reference
from decodeops.reference.trees import node_randomness

VERSION = f"kernel {sgl_kernel.__version__}"  # sgl-kernel is numbered apart from SGLang

FULL_MASK, TREE_MASK = 0, 1
GPU_BLOCKS, HOST_BLOCKS = (264, 1024), (2, 16)  # its default is 2


def _renorm(case: Renorm, probs: Tensor) -> Tensor:
    """Its own kernels: its Python functions hand over to FlashInfer if that is installed."""
    out, ops = torch.empty_like(probs), torch.ops.sgl_kernel
    op = ops.top_k_renorm_probs if case.top_k else ops.top_p_renorm_probs
    op(probs, out, None, case.top_k or case.top_p)
    return out


def _batched(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
    return sgl_kernel.bmm_fp8(x, weight.mT, x_scales, weight_scales, torch.bfloat16)


def _build_tree(case: BuildTree, inputs: Search) -> Call:
    nodes, top_k, steps = case.shape
    mask = inputs.seq_lens.new_ones(case.full_mask_size(inputs) or case.batch * nodes**2, dtype=torch.bool)

    def run(*results: Tensor) -> None:
        if case.full:
            results[0].fill_(True)  # the prefixes, which are part of the result
        mode = FULL_MASK if case.full else TREE_MASK
        sgl_kernel.build_tree_kernel_efficient(*inputs, *results, top_k, steps, nodes, mode)

    links = inputs.seq_lens.new_full((4, case.batch, nodes), -1)
    return Call(returning_arguments(run), (mask, links[0].flatten(), *links[1:]))


def _verify(case: VerifyGreedy, verify: Any, inputs: tuple[Tensor, ...], *target: Tensor) -> Call:
    candidates, next_token, next_sibling = inputs[:3]
    retrieve_index = torch.arange(candidates.numel(), device=candidates.device).view_as(candidates)
    filled = partial(candidates.new_full, dtype=torch.int32)
    verdict = (
        filled((candidates.numel(),), 0),
        filled((case.batch, case.shape.steps + 1), -1),
        filled((case.batch,), 0),
    )

    def run(*verdict: Tensor) -> None:
        verify(*verdict, candidates, retrieve_index, next_token, next_sibling, *target)

    return Call(returning_arguments(run), verdict)


def _verify_sampling(case: VerifySampling, inputs: tuple[Tensor, ...]) -> Call:
    """It is given our random numbers, so that it takes the same path."""
    candidates, next_token, next_sibling, probs, seeds, offsets = inputs
    numbers = [pair for row in node_randomness(seeds, offsets, case.shape.nodes) for pair in row]
    coins = probs.new_tensor([coin / 2**40 for coin, _ in numbers]).view_as(candidates)
    draws = probs.new_tensor([draw / 2**64 for _, draw in numbers])
    _, paths, _ = reference.verify_tree_sampling(
        candidates, next_token, next_sibling, probs, seeds, offsets, case.shape.steps
    )
    target = coins, draws[paths.amax(dim=1)], probs, torch.zeros_like(probs)
    return _verify(case, sgl_kernel.tree_speculative_sampling_target_only, inputs, *target)


def _layers(pools: Tensor) -> list[Tensor]:
    return list(pools.flatten(0, 1).flatten(1, 2))


def _by_copy_engine(case: Transfer, inputs: TransferInputs) -> Call:
    dst = case.new_dst(inputs)
    if case.page_first:
        op, targets = kvcacheio.transfer_kv_all_layer_direct_lf_pf, list(dst.transpose(1, 2))
    else:
        op, targets = kvcacheio.transfer_kv_direct, _layers(dst)
    run = partial(op, _layers(inputs.src), targets)
    return Call(
        returning(dst, partial(run, page_size=case.page_size)),
        (inputs.src_slots.cpu(), inputs.dst_slots.cpu()),
    )


def _by_kernel(case: Transfer, inputs: TransferInputs, blocks: int) -> Call:
    def addresses(layers: Tensor) -> Tensor:
        return inputs.src_slots.new_tensor([layer.data_ptr() for layer in layers]).view(torch.uint64)

    dst = case.new_dst(inputs)
    pairs = list(zip(inputs.src, dst, strict=True))
    sizes = {"item_size": dst[0, 0, 0].nbytes}
    if case.layers == 1:
        op = kvcacheio.transfer_kv_per_layer_mla if case.mla else kvcacheio.transfer_kv_per_layer
    elif case.page_first:
        op, pairs = (
            kvcacheio.transfer_kv_all_layer_lf_pf,
            [(addresses(a), b.transpose(0, 1)) for a, b in pairs],
        )
        sizes |= {"dst_layout_dim": case.layers * sizes["item_size"], "num_layers": case.layers}
    else:
        op, pairs = kvcacheio.transfer_kv_all_layer, [(addresses(a), addresses(b)) for a, b in pairs]
        sizes |= {"num_layers": case.layers}
    run = partial(op, *(pool for pair in pairs for pool in pair), **sizes, block_quota=blocks)
    return Call(returning(dst, run), (inputs.src_slots, inputs.dst_slots), setting=f"{blocks} blocks")


def default(case: Case, inputs: Any) -> Iterator[Call]:
    match case:
        case Fp8Batch():
            yield Call(_batched, inputs)
        case Renorm():
            yield Call(partial(_renorm, case), (inputs,))
        case Bitmask():
            yield Call(returning_arguments(sgl_kernel.apply_token_bitmask_inplace_cuda), inputs)
        case BuildTree():
            yield _build_tree(case, inputs)
        case VerifySampling():
            yield _verify_sampling(case, inputs)
        case VerifyGreedy():
            yield _verify(case, sgl_kernel.verify_tree_greedy, inputs, inputs[3])
        case Packbits():
            y, *segments = inputs
            run = partial(sgl_kernel.segment_packbits, *segments, batch_size=case.batch)
            yield Call(returning_arguments(run), (y,))
        case Transfer(copy_engine=True):
            yield _by_copy_engine(case, inputs)
        case Transfer():
            for blocks in GPU_BLOCKS if case.link == WITHIN_GPU else HOST_BLOCKS:
                yield _by_kernel(case, inputs, blocks)
        case _:
            raise RefusedError(f"no op for {type(case).__name__}")
