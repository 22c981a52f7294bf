"""Sweeps of the ops of sparse latent attention."""

import torch

from benchmark.sweep.inputs import FP8, ceil_div, filled, integers, normal, scales, shuffled
from benchmark.sweep.plan import Problem, Sweep, cast, counts, near

KEYS, PAGE_SIZE, TOP_K = 8192, 64, 2048


def _bytes(*shape: int) -> torch.Tensor:
    """Finite as codes, as scales and as bf16."""
    return integers(64, *shape).byte()


def _append(tokens: int) -> Problem:
    cache, x = _bytes(ceil_div(tokens, PAGE_SIZE), PAGE_SIZE, 656), normal(tokens, 512)
    return Problem({"cache": cache, "x": x, "rope": normal(tokens, 64), "slots": shuffled(tokens)})


def _scores(batch: int, keys: int = KEYS, heads: int = 64) -> Problem:
    pages = batch * ceil_div(keys, PAGE_SIZE)
    queries = {"q": normal(batch, heads, 128, dtype=FP8), "weights": scales(batch, heads)}
    table = {"block_table": shuffled(pages).view(batch, -1), "seq_lens": filled(keys, batch)}
    return Problem({"logits": scales(batch, keys), "cache": _bytes(pages, PAGE_SIZE * 132)} | queries | table)


def _choice(batch: int, keys: int = KEYS, k: int = TOP_K) -> Problem:
    return Problem({"logits": normal(batch, keys, dtype=torch.float32), "k": k})


def _attention(batch: int, k: int = TOP_K, heads: int = 16) -> Problem:
    queries = {"q": normal(batch, heads, 512), "q_rope": normal(batch, heads, 64), "sm_scale": 0.07}
    keys = {
        "cache": _bytes(ceil_div(batch * k, PAGE_SIZE), PAGE_SIZE, 656),
        "slots": shuffled(batch * k).view(batch, k),
    }
    return Problem(queries | keys, 2 * batch * heads * k * 1088)


_AXES = {"batch": counts(136), "keys": near(KEYS)}
SWEEPS = [
    Sweep(
        "sparse_mla_decode",
        _attention,
        {"batch": counts(136), "k": near(TOP_K), "heads": counts(136, 8)},
        (16,),
    ),
    Sweep("append_latent", _append, {"tokens": counts(272, 16)}, (64,), from_l2=True),
    Sweep("indexer_logits", _scores, _AXES | {"heads": (16, 32, 64)}, (16,)),
    Sweep(
        "topk_indices",
        _choice,
        _AXES | {"k": near(TOP_K)},
        (16,),
        {"bf16": cast(torch.bfloat16, "logits")},
        from_l2=True,
    ),
]
