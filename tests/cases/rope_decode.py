"""Cases of `rope_paged_decode`."""

from itertools import product

import torch

from cases import attention_inputs, rope
from cases.attention import LLAMA, RAGGED, TRACES, dtypes_name
from cases.case import Case
from support.tensors import BF16, E4M3, F16, F32, poisoned

DTYPES = [(F16, F16), (BF16, BF16), (F16, E4M3), (BF16, E4M3)]


def step(random, lengths, rotary=None, norms=(), norm_dtype=None, table_dtype=F32, **parameters):
    """`lengths` leave out the new tokens, whose slots hold NaN. The rest is for `attention_inputs.decode`."""
    args = attention_inputs.decode(random, [length + 1 for length in lengths], **parameters)
    args.pop("q_scale", None)
    q, cache_lens, table = args["q"], args.pop("seq_lens") - 1, args["kv_indices"]
    page_size, kv_heads, head_size = args["k_cache"].shape[1:]
    if args["kv_indptr"] is None:
        pages = table[torch.arange(len(q), device=q.device), cache_lens // page_size]
    else:
        pages = table[args["kv_indptr"][1:] - 1]
    for name in "kv":
        args[name] = random.normal((len(q), kv_heads, head_size), q.dtype)
        cache = args[f"{name}_cache"]
        cache[pages, cache_lens % page_size] = torch.full_like(args[name], torch.nan).to(cache.dtype)
    args |= {f"{name}_norm": random.normal((head_size,), norm_dtype or q.dtype) for name in norms}
    return args | {
        "out": poisoned(q.shape, q.dtype, q.device),
        "cos_sin": rope.table(50, rotary or head_size, random.device).to(table_dtype),
        "positions": random.integers((len(q),), 0, 50),
        "slots": pages * page_size + cache_lens % page_size,
        "cache_lens": cache_lens,
    }


def typical(random, batch):
    """Its shapes stay the same from seed to seed."""
    lengths = (3 + random.permutation(batch) * 29 % 90).tolist()
    options = {"norms": "qk", "scales": "head", "window": 70, "sm_scale": 0.1}
    return step(random, lengths, table="flat", page_size=8, **options)


def cases():
    def case(name, lengths=RAGGED, **parameters):
        return Case("rope_paged_decode", name, step, lengths=lengths, **parameters)

    for (dtype, cache), head_size in product(DTYPES, (64, 128)):
        name = f"{dtypes_name(dtype, cache)}-d{head_size}"
        common = {"dtype": dtype, "cache": cache, "head_size": head_size}
        yield case(name, **common)
        yield case(f"{name}-norms", norms="qk", scales="head", heads=(7, 1), sanitize=True, **common)
    for (head_size, rotary), interleaved in product([(16, 16), (72, 32), (96, 96), (120, 64)], (False, True)):
        shape = {"head_size": head_size, "rotary": rotary, "interleaved": interleaved}
        yield case(f"d{head_size}-r{rotary}" + "-interleaved" * interleaved, norms="qk", cache=E4M3, **shape)
    for heads in [(1, 1), (8, 1), (18, 2), (7, 7)]:
        yield case(f"heads{heads[0]}-{heads[1]}", heads=heads)
    for window in (1, 2, 17, 2**40):
        yield case(f"window{window}", window=window)
    for layout in attention_inputs.LAYOUTS:
        yield case(layout, layout=layout, table="flat", page_size=3, index=torch.int64)
    yield case("q-norm-alone", norms="q", norm_dtype=F32, norm_eps=0.5, table_dtype=BF16)
    yield case("k-norm-alone", norms="k", norm_dtype=F16, table_dtype=F16)
    yield case("tile-edges", [0, 1, 14, 15, 16, 17, 127, 128, 129], heads=(2, 1))
    yield case("one-long", [2500], heads=(2, 1), head_size=128)
    for head_size in (64, 128):
        yield case(f"batch300-d{head_size}", [n % 19 for n in range(300)], heads=(2, 1), head_size=head_size)
    yield case("trace64", TRACES["trace64"], norms="qk", large=True, **LLAMA)
    yield Case("rope_paged_decode", "typical", typical, batch=4)
    yield Case("rope_paged_decode", "empty", typical, batch=0)


CASES = list(cases())
