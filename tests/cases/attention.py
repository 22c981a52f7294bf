"""Cases of the attention family, chosen to meet every kernel and the edges of its tiles and splits."""

from itertools import cycle, product

import torch

from cases.attention_inputs import (
    LAYOUTS,
    append,
    decode,
    decode_op,
    states,
    two_states,
    typical_decode,
    with_out,
)
from cases.case import Case
from support.tensors import BF16, E4M3, E5M2, F16, F32, FLOATS, short_name

# The pairs of q's dtype and the cache's.
DTYPES = [(F16, F16), (BF16, BF16), (F32, F32), (F16, E4M3), (BF16, E4M3), (F16, E5M2), (BF16, E5M2)]
FP8_QUERIES = (E4M3, E4M3)

# Llama-3.1-8B serving captures, from FlashInfer-Bench's gqa_paged_decode_h32_kv8_d128_ps1 (Apache-2.0).
TRACES = {
    "trace16": [204 + n for n in (37, 19, 64, 93, 272, 18, 19, 7, 52, 12, 10, 49, 5, 14, 21, 342)],
    "trace64": [
        *(416, 399, 444, 473, 652, 398, 399, 387, 432, 392, 390, 429, 385, 394, 401, 722),
        *(452, 2444, 2961, 1417, 2194, 2196, 1351, 1447, 1391, 401, 579, 395, 403, 397, 412, 390),
        *(398, 406, 392, 794, 515, 563, 391, 390, 396, 425, 406, 411, 2757, 3046, 696, 396),
        *(774, 516, 386, 397, 425, 2369, 405, 1997, 1463, 681, 431, 389, 722, 790, 383, 449),
    ],
}
LLAMA = {"heads": (32, 8), "head_size": 128}
# Blocks take many rows only in a call of many tokens over a wide table, whatever the lengths are.
LOOKS_LARGE = {"spare_tokens": 200, "width": 512}
RAGGED = [37, 0, 300, 1, 16]


def dtypes_name(dtype, cache):
    return short_name(dtype) if dtype == cache else f"{short_name(dtype)}-{short_name(cache)}"


def decode_case(name, lengths, table="block", **parameters):
    return Case(decode_op(table), name, decode, lengths=lengths, table=table, **parameters)


def kernel_cases():
    """Every cache dtype and padded head size, with few, some, many and very many query rows per KV head."""
    rows = {
        4: {"heads": (8, 2)},
        12: {"heads": (3, 1), "q_lens": [4, 2, 0]},
        40: {"heads": (40, 1)},
        91: {"heads": (7, 1), "q_lens": [13, 4, 1]},
    }
    tables = cycle(["block", "flat", "dense"])
    for (dtype, cache), head_size, count in product([*DTYPES, FP8_QUERIES], (64, 128, 256, 384, 512), rows):
        has_few_rows = cache == F32 or head_size > 256
        is_new_kernel = count == 4 or (count == 12 and cache != F32) or (count == 91 and not has_few_rows)
        yield decode_case(
            f"{dtypes_name(dtype, cache)}-d{head_size}-rows{count}",
            [277, 5, 17],
            next(tables),
            dtype=dtype,
            cache=cache,
            head_size=head_size,
            scales="head" if cache.itemsize == 1 else None,
            sanitize=is_new_kernel and (dtype, cache) not in [(F16, E4M3), (BF16, E5M2)],
            **rows[count],
        )


def block_cases():
    """Every size of block at head size 128, with every option and without."""
    options = {"mask": "tree", "sinks": True, "alibi": True, "window": 300, "soft_cap": 8.0, "head_size": 104}
    blocks = {
        "rows12": (3, False),
        "rows28": (7, False),
        "rows60-invariant": (15, True),
        "rows92": (23, False),
        "rows172": (43, False),
    }
    for (dtype, cache), (block, (tokens, invariant)) in product([*DTYPES, FP8_QUERIES], blocks.items()):
        if cache == F32:
            continue
        name = f"{dtypes_name(dtype, cache)}-block-{block}"
        common = {"dtype": dtype, "cache": cache, "heads": (4, 1), "q_lens": [tokens, 2, 0], **LOOKS_LARGE}
        common |= {"scales": "head" if cache.itemsize == 1 else None, "batch_invariant": invariant}
        is_distinct = (dtype, cache) not in [(F16, E4M3), (BF16, E5M2)]
        yield decode_case(name, [700, 5, 17], head_size=128, sanitize=is_distinct, **common)
        yield decode_case(f"{name}-everything", [530, 140, 17], **common | options)


def shape_cases():
    for (dtype, cache), head_size in product(DTYPES, (8, 24, 72, 96, 200, 264, 504)):
        name = f"{dtypes_name(dtype, cache)}-d{head_size}"
        yield decode_case(name, [45, 3], dtype=dtype, cache=cache, head_size=head_size)
    for (dtype, cache), head_size in product([(BF16, BF16), (BF16, E4M3), FP8_QUERIES], (8, 72, 96, 200)):
        name = f"{dtypes_name(dtype, cache)}-d{head_size}-rows18"
        yield decode_case(name, [45, 3], dtype=dtype, cache=cache, head_size=head_size, heads=(18, 1))
    yield decode_case("two-waves", [70, 200], heads=(7, 7), q_lens=[17, 1])
    for q_heads, kv_heads in [(1, 1), (3, 3), (8, 1), (9, 1), (16, 1), (17, 1), (32, 1), (33, 1), (142, 2)]:
        yield decode_case(f"heads{q_heads}-{kv_heads}", [70, 9], heads=(q_heads, kv_heads))
    for q_heads, kv_heads in [(40, 8), (24, 4), (28, 4), (64, 4), (14, 2), (12, 12)]:
        yield decode_case(f"heads{q_heads}-{kv_heads}", [40, 17], heads=(q_heads, kv_heads), head_size=128)


def length_cases():
    edges = [0, 1, 15, 16, 17, 31, 32, 33, 127, 128, 129, 255, 256, 257, 511, 512, 513]
    for table, invariant in product(("block", "flat", "dense"), (False, True)):
        name = f"{table}-invariant" if invariant else table
        common = {"table": table, "heads": (2, 1), "batch_invariant": invariant}
        yield decode_case(f"{name}-tile-edges", edges, **common)
        yield decode_case(f"{name}-one-long", [2500], sanitize=table == "block", **common)
        yield decode_case(f"{name}-skewed", [3, 1100, 0, 0, 20, 700, 1], **common)
        yield decode_case(f"{name}-no-keys", [0, 0, 0], **common)
        lengths = [request * 7 % 50 for request in range(33)]
        yield decode_case(f"{name}-batch33", lengths, sanitize=table == "flat", **common)
    for invariant in (False, True):
        name = "-invariant" * invariant
        lengths = [400 if request in (7, 1090) else request % 4 for request in range(1100)]
        yield decode_case(f"batch1100{name}", lengths, heads=(1, 1), page_size=2, batch_invariant=invariant)
        yield decode_case(f"many-chunks{name}", [17 * 512 + 5, 600], heads=(2, 1), batch_invariant=invariant)
    for dtype, cache in DTYPES:
        yield decode_case(f"{dtypes_name(dtype, cache)}-split", [900, 40], dtype=dtype, cache=cache)


def addressing_cases():
    for page_size, table in product((1, 2, 3, 16, 17, 48, 256), ("block", "flat")):
        yield decode_case(f"{table}-page{page_size}", RAGGED, table, page_size=page_size)
    for layout, table, cache in product(LAYOUTS, ("block", "dense"), (BF16, E4M3)):
        yield decode_case(
            f"{table}-{layout}-{short_name(cache)}", [37, 0, 90], table, layout=layout, cache=cache
        )
    for table in ("block", "flat", "dense"):
        yield decode_case(f"{table}-int64", RAGGED, table, index=torch.int64, q_lens=[2, 0, 1, 1, 3])
    yield decode_case("no-seq-lens", RAGGED, "flat", page_size=1, seq_lens=None)
    yield decode_case("no-seq-lens", [50, 50], "dense", seq_lens=None)
    yield decode_case("wide-table", RAGGED, width=8192)
    yield decode_case("spare-room", RAGGED, "dense", width=333)
    yield decode_case(
        "fp8-rows-of-8-bytes", RAGGED, cache=E4M3, head_size=8, heads=(3, 3), layout="interleaved"
    )

    def one_kv_head(random):
        args = decode(random, RAGGED, table="dense", heads=(4, 1))
        return args | {"k": args["k"][:, :, 0], "v": args["v"][:, :, 0]}

    yield Case("flash_decode", "3d-cache", one_kv_head)


def option_cases():
    several = {"q_lens": [3, 0, 5, 1, 16]}
    options = {
        "base2": {"lse_base2": True},
        "sm-scale": {"sm_scale": 0.4},
        "sm-scale-zero": {"sm_scale": 0.0},
        "sm-scale-negative": {"sm_scale": -0.1},
        **{f"scales-{kind}": {"scales": kind} for kind in ("scalar", "tensor", "head")},
        **{f"window{window}": {"window": window} for window in (1, 2, 16, 17, 200, 2**40)},
        "soft-cap": {"soft_cap": 2.0},
        "soft-cap-large": {"soft_cap": 50.0},
        "sinks": {"sinks": True},
        "sinks-base2": {"sinks": True, "lse_base2": True},
        "alibi": {"alibi": True},
        "causal": several,
        "causal-spare-tokens": several | {"spare_tokens": 3, "max_q_len": 20, "sinks": True},
        "causal-one-each": {"q_lens": [1, 0, 1, 1, 1]},
        "causal-32": {"q_lens": [32, 0, 31, 1, 2]},
        "causal-more-queries-than-keys": {"q_lens": [1, 2, 1, 4, 20]},
        "causal-window": several | {"window": 4},
        "causal-alibi": several | {"alibi": True},
        "tree": several | {"mask": "tree"},
        "tree-32": {"q_lens": [32, 0, 31, 1, 2], "mask": "tree"},
        "tree-window": several | {"mask": "tree", "window": 3},
        "tree-alibi": several | {"mask": "tree", "alibi": True},
        "any-mask": {"q_lens": [3, 2, 5, 3, 16], "mask": "any", "alibi": True, "window": 6},
    }
    for (name, parameters), dtype in product(options.items(), (BF16, F32)):
        yield decode_case(f"{short_name(dtype)}-{name}", RAGGED, dtype=dtype, **parameters)
    for name, parameters in options.items():
        if "q_lens" not in parameters:  # Those have many rows already
            yield decode_case(f"rows17-{name}", RAGGED, heads=(17, 1), **parameters)
    yield decode_case("left-padded", RAGGED, "dense", starts=[5, 0, 283, 1, 20], index=torch.int64)

    everything = several | {"mask": "tree", "scales": "head", "sinks": True, "alibi": True, "lse_base2": True}
    everything |= {"window": 600, "soft_cap": 8.0, "sm_scale": 0.2, "spare_tokens": 2, "head_size": 72}
    tables = cycle(["block", "flat", "dense"])
    for (dtype, cache), invariant in product(DTYPES, (False, True)):
        yield decode_case(
            f"{dtypes_name(dtype, cache)}-everything" + "-invariant" * invariant,
            [37, 0, 1100, 1, 16],
            next(tables),
            dtype=dtype,
            cache=cache,
            option_dtype=dtype,
            heads=(2, 2),
            batch_invariant=invariant,
            sanitize=cache in (BF16, F32),
            **everything,
        )


def chunk_cases():
    """Queries that are cut into pieces, alone and beside decodes, on both mainloops."""
    mixed = {"lengths": [40, 430, 0, 9, 150], "q_lens": [1, 140, 0, 2, 150], "heads": (2, 1)}
    options = {
        "mixed": {"sanitize": True},
        "mixed-invariant": {"batch_invariant": True, "lengths": [40, 600, 0, 9, 150], "sanitize": True},
        "mixed-e4m3": {"cache": E4M3, "scales": "head", "table": "flat", "page_size": 1},
        "mixed-f32": {"dtype": F32},
        "mixed-f32-invariant": {"dtype": F32, "batch_invariant": True, "lengths": [40, 600, 0, 9, 150]},
        "window": {"window": 70, "alibi": True, "sinks": True, "soft_cap": 9.0, "spare_tokens": 3},
        "more-queries-than-keys": {"lengths": [40, 70, 0, 1, 3]},
        "left-padded": {"table": "dense", "starts": [0, 37, 5, 9, 100]},
        "left-padded-f32": {"table": "dense", "starts": [41, 300, 0, 8, 1], "dtype": F32, "window": 99},
    }
    for name, parameters in options.items():
        yield decode_case(f"chunk-{name}", **mixed | parameters)
    for dtype in (F16, BF16):  # Their drafts take shorter tiles
        shape = {"q_lens": [30], "heads": (7, 1), "head_size": 128, **LOOKS_LARGE}
        yield decode_case(f"chunk-{short_name(dtype)}-d128", [300], dtype=dtype, sanitize=True, **shape)
    yield decode_case(
        "chunk-transposed", **mixed | {"head_size": 128, "cache": E4M3, "batch_invariant": True}
    )
    lengths = [
        request * 37 % 150 for request in range(300)
    ]  # Widening runs on across segments and work lists
    yield decode_case("many-requests-e4m3", lengths, cache=E4M3, heads=(20, 1), head_size=64)
    yield decode_case("chunk-even", [100, 90], q_lens=[70, 70], heads=(3, 1))
    yield decode_case("chunk-group-of-130", [50, 9], q_lens=[7, 1], heads=(130, 1))
    q_lens = [70 if request % 17 == 5 else request % 3 for request in range(40)]
    yield decode_case("chunk-over-32-requests", [n + 3 for n in q_lens], q_lens=q_lens, heads=(2, 1))
    yield decode_case("chunk-over-32-pieces", [5, 90], q_lens=[1, 80], heads=(4, 1), dtype=F32, head_size=8)
    trees = {"lengths": [300, 128, 40], "q_lens": [128, 97, 33], "heads": (2, 1)}
    for dtype in (BF16, F32):
        yield decode_case(f"{short_name(dtype)}-tree-128", dtype=dtype, mask="tree", **trees)
        rules = {"mask": "any", "alibi": True, "window": 40}
        yield decode_case(f"{short_name(dtype)}-any-mask-128", dtype=dtype, **trees | rules)


def large_cases():
    for name, lengths in TRACES.items():
        yield decode_case(name, lengths, "flat", page_size=1, seq_lens=None, large=True, **LLAMA)
    skewed = [32768, *(64 + 31 * request for request in range(31))]
    shapes = {
        "1x128k": ([131072], {}),
        "1x128k-invariant": ([131072], {"batch_invariant": True}),
        "1x1m": ([2**20], {"heads": (4, 1)}),
        "skew32": (skewed, {}),
        "skew32-e4m3": (skewed, {"cache": E4M3, "scales": "tensor", "layout": "interleaved"}),
        "skew32-f32": (skewed, {"dtype": F32}),
        "16x4k-dense": ([4096] * 16, {"table": "dense", "dtype": F16}),
        "160x512": ([512] * 160, {}),
        "8x4k-4-queries": ([4096] * 8, {"q_lens": [4] * 8, "mask": "tree"}),
        "skew32-16-queries": (skewed, {"q_lens": [16] * 32, "cache": E4M3}),
        "8x4k-tree-64": ([4096] * 8, {"q_lens": [64, 40] * 4, "mask": "tree", "heads": (28, 4)}),
        "chunk-among-decodes": ([3000, *skewed[1:]], {"q_lens": [700] + [1] * 31, "heads": (8, 2)}),
        "chunk-invariant": ([20000], {"q_lens": [300], "heads": (8, 2), "batch_invariant": True}),
        "chunk-d256-fp8-queries": (
            [5000],
            {"q_lens": [300], "heads": (4, 2), "head_size": 256, "dtype": E4M3},
        ),
        "8x8k-d64": ([8192] * 8, {"heads": (14, 2), "head_size": 64, "sinks": True}),
        "8x8k-d256": ([8192] * 8, {"heads": (8, 4), "head_size": 256, "window": 4096, "soft_cap": 50.0}),
        "2x8k-d512": ([8192] * 2, {"heads": (16, 1), "head_size": 512, "cache": E5M2}),
    }
    for name, (lengths, parameters) in shapes.items():
        yield decode_case(name, lengths, large=True, **LLAMA | parameters)


def merge_cases():
    for dtype, head_size in product(FLOATS, (1, 7, 8, 100, 128, 1030)):
        name, shape = f"{short_name(dtype)}-d{head_size}", {"dtype": dtype, "head_size": head_size}
        yield Case("merge_state", name, two_states, sanitize=head_size in (7, 128), **shape)
        yield Case("merge_states", name, states, parts=3, sanitize=head_size in (7, 128), **shape)
        if head_size == 128:
            yield Case(
                "merge_state", f"{name}-head-major", two_states, lse_head_major=True, sanitize=True, **shape
            )
    for base2, head_major in product((False, True), repeat=2):
        name = f"base-{'2' if base2 else 'e'}-{'head' if head_major else 'token'}-major"
        options = {"lse_base2": base2, "lse_head_major": head_major, "dtype": F32}
        yield Case("merge_state", name, two_states, batch=37, **options)
        yield Case("merge_state_out", name, with_out(two_states), strided=True, **options)
    for parts in (0, 1, 2, 5, 33, 130):
        yield Case("merge_states", f"parts{parts}", states, parts=parts, dtype=F32, lse_base2=parts == 5)
    for offset in (-3000, 3000):
        yield Case("merge_state", f"lse-near{offset}", two_states, offset=offset)
    yield Case("merge_state", "4096x32x128", two_states, batch=4096, heads=32, head_size=128, large=True)
    yield Case(
        "merge_states", "70000x3x1x16", states, batch=70000, parts=3, heads=1, head_size=16, large=True
    )


def append_cases():
    for (dtype, cache), scales in product(DTYPES, (None, "scalar", "head")):
        name = f"{dtypes_name(dtype, cache)}-{scales or 'no'}-scales"
        yield Case(
            "append_kv", name, append, dtype=dtype, cache=cache, scales=scales, sanitize=scales == "head"
        )
    for layout, cache in product(LAYOUTS, (BF16, E4M3)):
        yield Case("append_kv", f"{layout}-{short_name(cache)}", append, layout=layout, cache=cache)
    for head_size, page_size in [(8, 1), (72, 3), (512, 16)]:
        shape = {"head_size": head_size, "page_size": page_size, "kv_heads": 5, "batch": 40}
        yield Case(
            "append_kv", f"d{head_size}-page{page_size}", append, index=torch.int32, cache=E5M2, **shape
        )
    yield Case("append_kv", "bf16-scale-dtype", append, cache=E4M3, scales="tensor", option_dtype=BF16)
    yield Case("append_kv", "70000-tokens", append, batch=70000, cache=E4M3, scales="head", large=True)


def contract_cases():
    makers = {
        "flash_decode": (typical_decode, {"table": "dense"}),
        "gqa_paged_decode": (typical_decode, {"table": "flat"}),
        "merge_state": (two_states, {}),
    }
    for op, (make, parameters) in makers.items():
        yield Case(f"{op}_out", "strided", with_out(make), batch=4, strided=True, **parameters)
        yield Case(f"{op}_out", "no-lse", with_out(make), batch=4, lse=False, **parameters)
    makers |= {f"{op}_out": (with_out(make), parameters) for op, (make, parameters) in makers.items()}
    makers |= {"merge_states": (states, {"parts": 3}), "append_kv": (append, {"scales": "head"})}
    for op, (make, parameters) in makers.items():
        yield Case(op, "typical", make, batch=4, **parameters)
        yield Case(op, "empty", make, batch=0, **parameters)
    for lse in (True, False):
        name = "split-strided" if lse else "split-no-lse"
        yield Case("gqa_paged_decode_out", name, with_out(decode), lengths=[900, 0, 4], strided=True, lse=lse)
    yield decode_case("tokens-but-no-requests", [], q_lens=[], spare_tokens=3)


CASES = [
    *kernel_cases(),
    *block_cases(),
    *shape_cases(),
    *length_cases(),
    *addressing_cases(),
    *option_cases(),
    *chunk_cases(),
    *large_cases(),
    *merge_cases(),
    *append_cases(),
    *contract_cases(),
]
