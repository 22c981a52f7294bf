"""vLLM's two back ends for latent attention on Hopper: FlashMLA and FlashAttention-3."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmark.cases.attention import AttentionInputs
from benchmark.cases.latent import LATENT_SIZE, ROPE_SIZE, LatentAttention, split
from benchmark.contenders import FP8_MATH_TOLERANCE, Call
from benchmark.contenders.vllm import FA3_SPLITS, PACKAGE, plan_fa3

torch.ops.load_library(str(PACKAGE / "_flashmla_C.abi3.so"))
torch.ops.load_library(str(PACKAGE / "_flashmla_extension_C.abi3.so"))


def _run_fa3(forward: Callable[..., tuple[Tensor, ...]], queries: Tensor, cache: Tensor) -> Tensor:
    """The rotary parts are its q and k, and `q_v` meets v."""
    (q, q_rope), (latents, ropes) = split(queries), split(cache)
    return forward(q_rope, ropes, latents, q_v=q)[0]


def fa3(case: LatentAttention, inputs: AttentionInputs) -> Iterator[Call]:
    for setting, splits in FA3_SPLITS.items():
        forward = plan_fa3(case, inputs, ROPE_SIZE, LATENT_SIZE, splits)
        yield Call(partial(_run_fa3, forward), (inputs.q, inputs.k), setting)


def flashmla(case: LatentAttention, inputs: AttentionInputs) -> Iterator[Call]:
    """Its schedule is made once for all layers, and for FP8 it needs an FP8 query. Neither is timed."""
    q = inputs.q.unflatten(0, (case.batch, case.q_len)).to(case.cache_dtype)
    common = LATENT_SIZE, inputs.seq_lens, inputs.block_table, case.sm_scale, True
    if case.is_fp8:
        ops, scale = torch.ops._flashmla_extension_C, torch.ones(1, device=q.device)
        schedule = ops.get_mla_decoding_metadata_dense_fp8(inputs.seq_lens, case.q_len * case.q_heads, 1)
        yield Call(
            lambda q, cache: ops.fwd_kvcache_mla_fp8(q, cache, *common, *schedule, scale, scale)[0],
            (q, inputs.k),
            tolerance=FP8_MATH_TOLERANCE,
        )
    else:
        decode = torch.ops._flashmla_C.dense_decode_fwd
        schedule = decode(q, inputs.k, *common, None, None, None)[2:]
        yield Call(lambda q, cache: decode(q, cache, *common, *schedule, None)[0], (q, inputs.k))
