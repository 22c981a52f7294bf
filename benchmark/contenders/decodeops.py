"""decodeops, through its public Python functions."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import decodeops
from benchmark.case import Case
from benchmark.cases.attention import Attention, AttentionInputs, Merge
from benchmark.cases.batched import Fp4Batch, Fp8Batch
from benchmark.cases.conversion import Dequantize, QuantizeFp4
from benchmark.cases.gemv import Int4, Nvfp4
from benchmark.cases.sampling import Argmax, Bitmask, Filtered, Renorm, Sample
from benchmark.cases.small_ops import EPS, PAGE_SIZE, AddRmsnorm, Gate, Rmsnorm, Rope, RopeInputs
from benchmark.cases.transfer import Transfer, TransferInputs
from benchmark.cases.trees import BuildTree, Packbits, VerifyGreedy, VerifySampling
from benchmark.contenders import FP4_ROUNDING_TOLERANCE, Call, RefusedError, returning, returning_arguments

VERSION = decodeops.__version__


def _attention(case: Attention, inputs: AttentionInputs) -> Call:
    options: dict[str, Any] = {"batch_invariant": case.batch_invariant}
    if case.is_fp8:
        scale = torch.ones(1, device=inputs.q.device)
        options |= {"k_scale": scale, "v_scale": scale}
    if case.q_len > 1:
        options |= {"q_indptr": inputs.q_indptr, "max_q_len": case.q_len}

    # A server captures its graphs before any request arrives, so paged calls are captured at length 1.
    stand_ins: list[tuple[Tensor, Tensor]] = []
    attend: Callable[..., tuple[Tensor, Tensor]]
    if case.page_size is None:
        attend = partial(decodeops.flash_decode, **options)
    elif case.page_size == 1:
        options |= {"kv_indptr": inputs.kv_indptr, "kv_indices": inputs.kv_indices}
        attend = partial(decodeops.gqa_paged_decode, **options)
        stand_ins.append((inputs.kv_indptr, torch.arange(case.batch + 1)))
    else:
        options |= {"kv_indptr": None, "kv_indices": inputs.block_table, "seq_lens": inputs.seq_lens}
        attend = partial(decodeops.gqa_paged_decode, **options)
        stand_ins.append((inputs.seq_lens, torch.ones(case.batch)))

    return Call(lambda q, k, v: attend(q, k, v)[0], (inputs.q, inputs.k, inputs.v), stand_ins=stand_ins)


def _rope(case: Rope, inputs: RopeInputs) -> Call:
    q, k, v, cos_sin, positions = inputs
    if not case.appends:
        run = partial(decodeops.rope, cos_sin=cos_sin, positions=positions)
        return Call(returning_arguments(run), (q, k))
    slots = torch.arange(case.rows, device=q.device)
    run = partial(decodeops.rope_append_kv, cos_sin=cos_sin, positions=positions, slots=slots)
    caches = (torch.zeros_like(new).unflatten(0, (-1, PAGE_SIZE)) for new in (k, v))
    return Call(returning_arguments(run), (q, *caches, k, v))


def _filters(case: Filtered, device: torch.device) -> dict[str, Any]:
    """A tensor for each, with a value for each row, as a server holds them."""
    filters = {"top_k": case.top_k, "top_p": case.top_p}
    return {name: torch.full((case.rows,), value, device=device) for name, value in filters.items() if value}


def _sample(case: Sample, inputs: Tensor) -> Call:
    seeds = torch.arange(case.rows, device=inputs.device)
    offsets = cycle(torch.arange(256, device=inputs.device).unbind())
    options: dict[str, Any] = {"from_probs": case.from_probs, **_filters(case, inputs.device)}
    return Call(lambda values: decodeops.sample(values, seeds, next(offsets), **options), (inputs,))


def _transfer(case: Transfer, inputs: TransferInputs) -> Call:
    dst = case.new_dst(inputs)
    targets, sources = ([layer for part in side for layer in part] for side in (dst, inputs.src))
    run = partial(decodeops.transfer_kv, targets, sources, copy_engine=case.copy_engine)
    return Call(returning(dst, run), [slots.cpu() if case.copy_engine else slots for slots in inputs[1:]])


def default(case: Case, inputs: Any) -> Iterator[Call]:
    match case:
        case Attention():
            yield _attention(case, inputs)
        case Merge():
            yield Call(lambda *states: decodeops.merge_state(*states, lse_base2=True)[0], inputs)
        case Fp4Batch():
            yield Call(decodeops.fp4_gemv, inputs)
        case Fp8Batch():
            yield Call(decodeops.scaled_gemv, inputs)
        case Dequantize(layer=Int4()):
            yield Call(decodeops.dequantize_int4, inputs)
        case Dequantize(layer=Nvfp4()):
            yield Call(decodeops.dequantize_fp4, inputs)
        case QuantizeFp4():
            yield Call(decodeops.quantize_fp4, (inputs,), tolerance=FP4_ROUNDING_TOLERANCE)
        case BuildTree():
            size = case.full_mask_size(inputs)
            yield Call(partial(decodeops.build_tree, top_k=case.shape.top_k, full_mask_size=size), inputs)
        case VerifySampling():
            yield Call(partial(decodeops.verify_tree_sampling, depth=case.shape.steps), inputs)
        case VerifyGreedy():
            yield Call(partial(decodeops.verify_tree_greedy, depth=case.shape.steps), inputs)
        case Packbits():
            yield Call(returning_arguments(decodeops.segment_packbits), inputs)
        case Transfer():
            yield _transfer(case, inputs)
        case Rmsnorm():
            yield Call(partial(decodeops.rmsnorm, eps=EPS), inputs)
        case AddRmsnorm():
            yield Call(returning_arguments(partial(decodeops.fused_add_rmsnorm, eps=EPS)), inputs)
        case Gate(function="silu"):
            yield Call(decodeops.silu_and_mul, (inputs,))
        case Gate():
            yield Call(partial(decodeops.gelu_and_mul, tanh=case.function == "gelu_tanh"), (inputs,))
        case Rope():
            yield _rope(case, inputs)
        case Argmax():
            yield Call(decodeops.argmax, (inputs,))
        case Sample():
            yield _sample(case, inputs)
        case Renorm():
            yield Call(partial(decodeops.renorm_probs, **_filters(case, inputs.device)), (inputs,))
        case Bitmask():
            yield Call(returning_arguments(decodeops.apply_token_bitmask), inputs)
        case _:
            raise RefusedError(f"no op for {type(case).__name__}")
