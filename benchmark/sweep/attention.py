"""Sweeps of attention, and of the ops that fill, merge and move its caches."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

import decodeops
from benchmark.sweep.inputs import FP8, ceil_div, filled, integers, normal, scales, shuffled
from benchmark.sweep.plan import Arguments, Option, Problem, Sweep, cast, counts, given, near

KEYS, HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 2048, 32, 8, 128, 16


def _requests(batch: int, keys: int, query_tokens: int) -> Arguments:
    several = {"q_indptr": torch.arange(batch + 1) * query_tokens, "max_q_len": query_tokens}
    return {"seq_lens": filled(keys, batch)} | (several if query_tokens > 1 else {})


def _block_table(batch: int, pages: int) -> Arguments:
    return {"kv_indptr": None, "kv_indices": shuffled(pages).view(batch, -1)}


def _paged(
    dtype: torch.dtype,
    batch: int,
    keys: int = KEYS,
    query_tokens: int = 1,
    kv_heads: int = KV_HEADS,
    group: int = HEADS // KV_HEADS,
    head_size: int = HEAD_SIZE,
    page_size: int = PAGE_SIZE,
) -> Problem:
    pages = batch * ceil_div(keys, page_size)
    q = normal(batch * query_tokens, kv_heads * group, head_size)
    k, v = normal(2, pages, page_size, kv_heads, head_size, dtype=dtype)
    arguments = {"q": q, "k_cache": k, "v_cache": v} | _block_table(batch, pages)
    return Problem(arguments | _requests(batch, keys, query_tokens), 4 * q.numel() * keys)


def _dense(batch: int, keys: int = KEYS) -> Problem:
    q, (k, v) = normal(batch, HEADS, HEAD_SIZE), normal(2, batch, keys, KV_HEADS, HEAD_SIZE)
    return Problem({"q": q, "k": k, "v": v}, 4 * q.numel() * keys)


def _latent(
    dtype: torch.dtype,
    batch: int,
    keys: int = 2 * KEYS,
    query_tokens: int = 1,
    heads: int = 16,
    page_size: int = 64,
) -> Problem:
    pages = batch * ceil_div(keys, page_size)
    q, q_rope = (normal(batch * query_tokens, heads, width) for width in (512, 64))
    latents, ropes = (normal(pages, page_size, width, dtype=dtype) for width in (512, 64))
    arguments = {"q": q, "q_rope": q_rope, "latent_cache": latents, "rope_cache": ropes, "sm_scale": 0.07}
    arguments |= _block_table(batch, pages) | _requests(batch, keys, query_tokens)
    return Problem(arguments, 2 * (2 * q.numel() + q_rope.numel()) * keys)


def _lightning(batch: int, heads: int = 64, head_size: int = HEAD_SIZE) -> Problem:
    vectors = dict(zip(("out", "q", "k", "v"), normal(4, batch, heads, head_size), strict=True))
    state = normal(batch, heads, head_size, head_size, dtype=torch.float32)
    return Problem(vectors | {"state": state, "slopes": scales(heads)})


def _gated_delta(batch: int, query_tokens: int = 1, group: int = 2, head_size: int = HEAD_SIZE) -> Problem:
    tokens, heads, channels = batch * query_tokens, 16 * group, 16 * (2 + group) * head_size
    (out, z), (a, b) = normal(2, tokens, heads, head_size), normal(2, tokens, heads)
    state = normal(tokens, heads, head_size, head_size, dtype=torch.float32)
    arguments = {"out": out, "state": state, "conv_state": normal(tokens, 2 + query_tokens, channels).mT}
    arguments |= {"qkv": normal(tokens, channels), "conv_weight": normal(channels, 4), "a": a, "b": b, "z": z}
    arguments |= {"a_log": scales(heads), "dt_bias": scales(heads), "norm_weight": normal(head_size)}
    requests = {"slots": shuffled(tokens).view(batch, -1), "q_indptr": torch.arange(batch + 1) * query_tokens}
    return Problem(arguments | requests)


def _pattern(tokens: int, verticals: int = 256, slashes: int = 256) -> Problem:
    """Evenly spaced columns, and the diagonals nearest to the main one."""
    columns = (torch.arange(verticals) * (tokens // verticals)).repeat(1, HEADS, 1)
    diagonals = torch.arange(slashes).flip(0).repeat(1, HEADS, 1)
    lengths = {"q_lens": filled(tokens, 1), "kv_lens": filled(tokens, 1), "max_q_len": tokens}
    return Problem({"verticals": columns, "slashes": diagonals} | lengths)


def _sparse(tokens: int, head_size: int = HEAD_SIZE) -> Problem:
    pattern = _pattern(tokens).arguments
    names = "block_count", "block_offset", "column_count", "column_index"
    lists = dict(zip(names, decodeops.vertical_slash_indices(**pattern), strict=True))
    q, (k, v) = normal(1, tokens, HEADS, head_size), normal(2, 1, tokens, KV_HEADS, head_size)
    keys = pattern["verticals"].size(2) + pattern["slashes"].size(2)
    return Problem({"q": q, "k": k, "v": v} | lists, 4 * q.numel() * keys)


def _two_parts(tokens: int, head_size: int = HEAD_SIZE) -> Problem:
    (v_a, v_b), (s_a, s_b) = normal(2, tokens, HEADS, head_size), scales(2, tokens, HEADS)
    return Problem({"v_a": v_a, "s_a": s_a, "v_b": v_b, "s_b": s_b})


def _parts(tokens: int, parts: int = 4) -> Problem:
    return Problem({"v": normal(tokens, parts, HEADS, HEAD_SIZE), "s": scales(tokens, parts, HEADS)})


def _append(tokens: int, head_size: int = HEAD_SIZE) -> Problem:
    k, v = normal(2, tokens, KV_HEADS, head_size)
    k_cache, v_cache = normal(2, ceil_div(tokens, PAGE_SIZE), PAGE_SIZE, KV_HEADS, head_size)
    arguments = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": shuffled(tokens)}
    return Problem(arguments, bytes_read=k.nbytes + v.nbytes)


def _rope(tokens: int, head_size: int = HEAD_SIZE) -> Problem:
    q, k = normal(tokens, HEADS, head_size), normal(tokens, KV_HEADS, head_size)
    angles = normal(KEYS, head_size // 2, dtype=torch.float32)
    table = {"cos_sin": torch.cat((angles.cos(), angles.sin()), dim=1), "positions": integers(KEYS, tokens)}
    return Problem({"q": q, "k": k} | table, bytes_read=q.nbytes + k.nbytes)


def _rope_append(tokens: int, head_size: int = HEAD_SIZE) -> Problem:
    rope = _rope(tokens, head_size)
    return rope._replace(arguments=rope.arguments | _append(tokens, head_size).arguments)


def _rope_decode(batch: int, **sizes: int) -> Problem:
    """Each request's last slot is free for its new token."""
    paged = _paged(torch.bfloat16, batch, **sizes)
    arguments = dict(paged.arguments)
    q, cache_lens = arguments["q"], arguments.pop("seq_lens") - 1
    slots = arguments["kv_indices"][:, -1] * PAGE_SIZE + cache_lens % PAGE_SIZE
    new = {"out": torch.empty_like(q), "v": normal(batch, KV_HEADS, q.size(2)), "slots": slots}
    arguments |= new | {"cache_lens": cache_lens}
    return paged._replace(arguments=_rope(batch, q.size(2)).arguments | arguments)


def _transfer(entries: int, head_size: int = HEAD_SIZE) -> Problem:
    dst, src = (list(pools) for pools in normal(2, 8, entries, KV_HEADS, head_size))
    return Problem({"dst": dst, "src": src, "dst_slots": shuffled(entries), "src_slots": shuffled(entries)})


_HEAD_SIZES = [size + more for size in (64, 96, 128, 256) for more in (0, 8, 16)]
_PAGE_SIZES = counts(17)
_INVARIANT: dict[str, Option] = {"batch_invariant": given(batch_invariant=True)}
_LOGITS: dict[str, Option] = {
    "soft_cap": given(soft_cap=30.0),
    "alibi_slopes": lambda _: {"alibi_slopes": scales(HEADS)},
}
_DECODE: dict[str, Option] = {
    **_LOGITS,
    **_INVARIANT,
    "window": given(window=KEYS - 1),
    "sinks": lambda _: {"sinks": scales(HEADS)},
    "k_scale, v_scale": lambda _: {"k_scale": scales(KV_HEADS), "v_scale": scales(KV_HEADS)},
}
_FP8_CACHE: dict[str, Option] = {"FP8 cache": cast(FP8, "k_cache", "v_cache")}
_ROTATIONS: dict[str, Option] = {
    "interleaved": given(interleaved=True),
    "half of each head": lambda plain: {"cos_sin": plain["cos_sin"][:, ::2].contiguous()},
}
_HEAD_NORMS: dict[str, Option] = {
    "q_norm, k_norm": lambda _: {"q_norm": normal(HEAD_SIZE), "k_norm": normal(HEAD_SIZE)}
}
_DECODE_AXES = {"batch": counts(136), "keys": near(KEYS), "query_tokens": counts(66)}
_PAGED_AXES = _DECODE_AXES | {"group": counts(17), "head_size": _HEAD_SIZES, "page_size": _PAGE_SIZES}
_LATENT_AXES = _DECODE_AXES | {"heads": counts(136, 8), "page_size": _PAGE_SIZES}


def _per_token(
    op: str, make: Callable[..., Problem], options: Mapping[str, Option], **axes: Sequence[int]
) -> Sweep:
    return Sweep(op, make, {"tokens": counts(272, 16), **axes}, (64,), options, from_l2=True)


SWEEPS = [
    Sweep(
        "gqa_paged_decode",
        partial(_paged, torch.bfloat16),
        _PAGED_AXES | {"kv_heads": range(1, 73)},  # Each, since the multiprocessors are shared out by head
        (8,),
        _DECODE,
        "bf16",
    ),
    Sweep("gqa_paged_decode", partial(_paged, FP8), _PAGED_AXES, (16,), _DECODE, "FP8"),
    Sweep(
        "flash_decode",
        _dense,
        {"batch": counts(34), "keys": near(KEYS)},
        (8,),
        _DECODE | {"fp32": cast(torch.float32, "q", "k", "v")},
    ),
    Sweep("mla_paged_decode", partial(_latent, torch.bfloat16), _LATENT_AXES, (16,), _INVARIANT, "bf16"),
    Sweep("mla_paged_decode", partial(_latent, FP8), _LATENT_AXES, (16,), _INVARIANT, "FP8"),
    Sweep(
        "lightning_attention_decode",
        _lightning,
        {"batch": counts(17), "head_size": _HEAD_SIZES},
        (4,),
        {"slots": lambda plain: {"slots": shuffled(len(plain["q"]))}},
    ),
    Sweep(
        "gated_delta_decode",
        _gated_delta,
        {"batch": counts(68), "query_tokens": counts(9), "group": counts(9), "head_size": _HEAD_SIZES[:7]},
        (4,),
        {"bf16 states": cast(torch.bfloat16, "state")},
    ),
    Sweep(
        "vertical_slash_indices",
        _pattern,
        {"tokens": near(8192), "verticals": near(256, 1024), "slashes": near(256, 1024)},
        (8192,),
        {"not causal": given(causal=False)},
        from_l2=True,
    ),
    Sweep(
        "sparse_attention", _sparse, {"tokens": near(4096), "head_size": _HEAD_SIZES[:7]}, (4096,), _LOGITS
    ),
    _per_token("merge_state", _two_parts, {"lse_base2": given(lse_base2=True)}, head_size=_HEAD_SIZES),
    _per_token("merge_states", _parts, {}, parts=counts(34, 2)),
    _per_token("append_kv", _append, _FP8_CACHE, head_size=_HEAD_SIZES),
    _per_token("rope", _rope, _ROTATIONS, head_size=_HEAD_SIZES),
    _per_token("rope_append_kv", _rope_append, _ROTATIONS | _HEAD_NORMS | _FP8_CACHE, head_size=_HEAD_SIZES),
    Sweep(
        "rope_paged_decode",
        _rope_decode,
        {"batch": counts(136), "group": counts(8), "head_size": range(64, 129, 16)},
        (8,),
        _ROTATIONS | _HEAD_NORMS | _FP8_CACHE,
    ),
    Sweep("transfer_kv", _transfer, {"entries": near(1024), "head_size": near(128, step=4)}, (1024,)),
]
