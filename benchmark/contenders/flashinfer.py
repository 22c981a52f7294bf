"""FlashInfer: its tensor-core decode wrapper, XQA, merge_state, sampling and the small ops.

With FLASHINFER_DISABLE_JIT=1, a case whose module was not built ahead of time is recorded as such.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import flashinfer
import torch
from flashinfer import cake_sampling, sampling
from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper, xqa_batch_decode_with_kv_cache
from flashinfer.jit.core import MissingJITCacheError
from torch import Tensor

from benchmark.case import Case
from benchmark.cases.attention import Attention, AttentionInputs, Merge
from benchmark.cases.sampling import Renorm, Sample
from benchmark.cases.small_ops import EPS, HEAD_DIM, AddRmsnorm, Gate, Rmsnorm, Rope, RopeInputs
from benchmark.contenders import (
    FP8_MATH_TOLERANCE,
    TOLERANCE,
    Call,
    NotBuiltError,
    RefusedError,
    returning_arguments,
)

VERSION = flashinfer.__version__

WORKSPACE_BYTES = 256 * 2**20
XQA_PAGE_SIZES = (16, 32, 64, 128)


@contextmanager
def refusing_unbuilt_modules() -> Iterator[None]:
    try:
        yield
    except MissingJITCacheError as error:
        raise NotBuiltError(
            "its module was not built ahead of time, and FLASHINFER_DISABLE_JIT is set"
        ) from error


def new_workspace(inputs: AttentionInputs) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=inputs.q.device)


def _fa2(case: Attention, inputs: AttentionInputs, padded: bool) -> Call:
    """A padded plan is the kind that a graph can reuse; an exact one holds for these lengths only."""
    page_size = inputs.k.shape[1]
    last_page_len = (inputs.seq_lens - 1) % page_size + 1
    wrapper = BatchDecodeWithPagedKVCacheWrapper(
        new_workspace(inputs),
        use_cuda_graph=padded,
        use_tensor_cores=True,
        paged_kv_indptr_buffer=torch.empty_like(inputs.kv_indptr),
        paged_kv_indices_buffer=torch.empty_like(inputs.kv_indices),
        paged_kv_last_page_len_buffer=torch.empty_like(last_page_len),
        backend="fa2",
    )
    with refusing_unbuilt_modules():
        wrapper.plan(
            inputs.kv_indptr,
            inputs.kv_indices,
            last_page_len,
            case.q_heads,
            case.kv_heads,
            case.head_dim,
            page_size,
            q_data_type=inputs.q.dtype,
            kv_data_type=case.cache_dtype,
            q_len_per_req=case.q_len,
        )
    return Call(
        lambda q, k, v: wrapper.run(q, (k, v), enable_pdl=True),
        (inputs.q, inputs.k, inputs.v),
        setting="padded plan" if padded else "exact plan",
    )


def _either_launch(
    op: Callable[..., Any], arguments: Sequence[Tensor], in_place: bool = False
) -> Iterator[Call]:
    for early in (True, False):
        run = refusing_unbuilt_modules()(partial(op, enable_pdl=early))
        setting = "dependent launch" if early else "ordinary launch"
        yield Call(returning_arguments(run) if in_place else run, arguments, setting)


def _rope(inputs: RopeInputs) -> Call:
    @refusing_unbuilt_modules()
    def run(q: Tensor, k: Tensor) -> None:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(inputs.positions, q, k, HEAD_DIM, inputs.cos_sin)

    return Call(returning_arguments(run), (inputs.q.flatten(1), inputs.k.flatten(1)))


def _sampling_routes(case: Sample, deterministic: bool) -> dict[str, Callable[[Tensor], Tensor]]:
    """Each call is given a new seed, since torch's generator cannot be asked for one during a capture."""
    seeds = count()

    def seeded(sampler: Callable[..., Tensor]) -> Callable[..., Tensor]:
        options = {"top_p": case.top_p, "deterministic": deterministic, "offset": 0}
        return lambda *arguments, **more: sampler(*arguments, seed=next(seeds), **options, **more)

    top_p = seeded(sampling.top_p_sampling_from_probs)
    joint = partial(seeded(sampling.top_k_top_p_sampling_from_probs), filter_apply_order="joint")
    fused = partial(cake_sampling.top_k_top_p_sampling_from_probs, philox_offset=0)

    def probs(inputs: Tensor) -> Tensor:
        return inputs if case.from_probs else sampling.softmax(inputs)

    if case.top_k is None:
        return {"top-p": lambda x: top_p(probs(x))}
    routes = {
        "joint": lambda x: joint(probs(x), case.top_k),
        "renormalised": lambda x: top_p(sampling.top_k_renorm_probs(probs(x), case.top_k)),
        "masked": lambda x: top_p(probs(sampling.top_k_mask_logits(x, case.top_k))),
        "top-k first": lambda x: seeded(sampling.top_k_top_p_sampling_from_logits)(x, case.top_k),
    }
    if deterministic:  # It has no other mode
        routes["fused"] = lambda x: fused(probs(x), case.top_k, case.top_p, philox_seed=next(seeds))
    return routes


def default(case: Case, inputs: Any) -> Iterator[Call]:
    match case:
        case Attention():
            yield _fa2(case, inputs, padded=True)
            yield _fa2(case, inputs, padded=False)
        case Merge():
            yield Call(refusing_unbuilt_modules()(lambda *states: flashinfer.merge_state(*states)[0]), inputs)
        case Rmsnorm():
            yield from _either_launch(partial(flashinfer.rmsnorm, eps=EPS), inputs)
        case AddRmsnorm():
            yield from _either_launch(partial(flashinfer.fused_add_rmsnorm, eps=EPS), inputs, in_place=True)
        case Gate():
            yield from _either_launch(getattr(flashinfer, f"{case.function}_and_mul"), (inputs,))
        case Sample():
            for deterministic in (True, False):
                for route, run in _sampling_routes(case, deterministic).items():
                    yield Call(refusing_unbuilt_modules()(run), (inputs,), f"{route}, {deterministic=}")
        case Renorm(top_p=None):
            yield Call(
                refusing_unbuilt_modules()(partial(sampling.top_k_renorm_probs, top_k=case.top_k)), (inputs,)
            )
        case Renorm():
            yield Call(
                refusing_unbuilt_modules()(partial(sampling.top_p_renorm_probs, top_p=case.top_p)), (inputs,)
            )
        case Rope(appends=False):
            yield _rope(inputs)
        case Rope():
            raise RefusedError("the adapter has no fused cache write")
        case _:
            raise RefusedError(f"no op for {type(case).__name__}")


def _causal_bits(case: Attention, device: torch.device) -> Tensor:
    rows = [(2 << token) - 1 for token in range(case.q_len)]
    return torch.tensor([rows] * case.batch, dtype=torch.int32, device=device)[..., None].view(torch.uint16)


def xqa(case: Attention, inputs: AttentionInputs) -> Iterator[Call]:
    if case.page_size not in XQA_PAGE_SIZES:
        raise RefusedError(f"page size must be one of {XQA_PAGE_SIZES}")
    workspace = new_workspace(inputs)
    mask = _causal_bits(case, inputs.q.device) if case.q_len > 1 else None
    longest = max(case.lengths)

    @refusing_unbuilt_modules()
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return xqa_batch_decode_with_kv_cache(
            q,
            (k, v),
            workspace,
            inputs.block_table,
            inputs.seq_lens,
            longest,
            bmm1_scale=case.sm_scale,
            enable_pdl=True,
            q_len_per_req=case.q_len,
            mask=mask,
        )

    tolerance = FP8_MATH_TOLERANCE if case.is_fp8 else TOLERANCE
    yield Call(run, (inputs.q, inputs.k, inputs.v), tolerance=tolerance)
