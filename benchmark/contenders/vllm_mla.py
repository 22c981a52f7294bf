"""vLLM's FlashAttention-3 as its MLA back end calls it: the rotary parts are q and k, and `q_v` meets v."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from benchmark.cases.attention import AttentionInputs
from benchmark.cases.mla import LATENT_SIZE, ROPE_SIZE, LatentAttention, split
from benchmark.contenders import Call
from benchmark.contenders.vllm import FA3_MAX_SPLITS, plan_fa3


def _run(forward: Callable[..., tuple[Tensor, ...]], queries: Tensor, cache: Tensor) -> Tensor:
    (q, q_rope), (latents, ropes) = split(queries), split(cache)
    return forward(q_rope, ropes, latents, q_v=q)[0]


def fa3(case: LatentAttention, inputs: AttentionInputs) -> Iterator[Call]:
    for splits, setting in [
        (FA3_MAX_SPLITS, f"up to {FA3_MAX_SPLITS} splits"),
        (0, "its own choice of splits"),
    ]:
        forward = plan_fa3(case, inputs, ROPE_SIZE, LATENT_SIZE, splits)
        yield Call(partial(_run, forward), (inputs.q, inputs.k), setting=setting)
