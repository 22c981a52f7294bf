"""Cases of latent attention, chosen to meet every kernel and the edges of its steps and splits."""

from itertools import cycle, product

import torch

from cases import attention, attention_inputs
from cases.attention import LOOKS_LARGE, TRACES, dtypes_name
from cases.attention_inputs import with_out
from cases.case import Case
from decodeops.reference.mla import ROPE_SIZE, split_latent
from support.tensors import BF16, E4M3, E5M2, F16, F32, embedded

OP = "mla_paged_decode"
DTYPES = [pair for pair in attention.DTYPES if F32 not in pair]
RAGGED = [37, 0, 70]


def latent(random, lengths, heads=16, size=512, caches=1, scale=None, sm_scale=192**-0.5, **parameters):
    """Arguments of `mla_paged_decode`. `scale` is the scales' dtype; the rest is as for `decode`."""
    args = attention_inputs.decode(
        random, lengths, heads=(heads, 1), head_size=size + ROPE_SIZE, sm_scale=sm_scale, **parameters
    )
    del args["v_cache"]
    args["q"], args["q_rope"] = split_latent(args["q"])
    latents, ropes = split_latent(args.pop("k_cache")[:, :, 0])
    if caches == 2:
        latents, ropes = latents.contiguous(), embedded(ropes)
    if scale:
        args["q_scale"], args["kv_scale"] = (random.uniform((1,), 0.3, 1.5, scale) for _ in range(2))
    return args | {"latent_cache": latents, "rope_cache": ropes}


def typical(random, batch):
    """Every option at once, with shapes that stay the same from seed to seed while the lengths move."""
    lengths = (3 + random.permutation(batch) * 11 % 30).tolist()
    q_lens = [1 + request % 3 for request in range(batch)]
    options = {"q_lens": q_lens, "max_q_len": 3, "mask": "tree", "scale": F32}
    return latent(random, lengths, heads=2, table="flat", page_size=8, **options)


def case(name, lengths, **parameters):
    return Case(OP, name, latent, lengths=lengths, **parameters)


def kernel_cases():
    """Every cache dtype, width and kind of block. The GPU also takes each several times round its ring."""
    tables = cycle(["block", "flat"])
    shapes = [(512, 16), (512, 32), (512, 40), (512, 64), (256, 40)]
    for (dtype, cache), (size, heads) in product([*DTYPES, attention.FP8_QUERIES], shapes):
        name = f"{dtypes_name(dtype, cache)}-l{size}-heads{heads}"
        common = {"dtype": dtype, "cache": cache, "size": size, "heads": heads}
        common["scale"] = F32 if cache.itemsize == 1 else None
        large = LOOKS_LARGE | {"spare_tokens": 31} if heads > 16 else {}
        table = "block" if large else next(tables)
        is_distinct = (dtype, cache) not in [(F16, E4M3), (BF16, E5M2)]
        if is_distinct or heads in (16, 64):
            batch = large and large | {"q_lens": [1]}
            yield case(name, [70], table=table, sanitize=is_distinct, **common | batch)
        batch = large and large | {"q_lens": [1] * 4}
        yield case(f"{name}-long", [50000, 0, 333, 9000], table=table, large=True, **common | batch)
    for heads in (1, 5, 20, 72):
        yield case(f"heads{heads}", [20], heads=heads)


def length_cases():
    for invariant in (False, True):
        name = "-invariant" * invariant
        common = {"heads": 3, "batch_invariant": invariant}
        yield case(f"step-edges{name}", [0, 1, 15, 16, 17, 63, 64, 65, 129], **common)
        yield case(f"one-long{name}", [1100], table="flat", **common)
        yield case(f"no-keys{name}", [0, 0], **common)
        lengths = [request * 37 % 700 for request in range(5000)]
        yield case(f"batch5000{name}", [length // 20 for length in lengths], large=True, **common)
        yield case(f"batch200{name}", lengths[:200], large=True, **common | {"heads": 40})
    # These have 2, 3 to 4, and over 4 parts.
    yield case("skewed", [3, 600, 0, 150, 70], sanitize=True)
    yield case("split-among-tokens", [200, 90], heads=7, q_lens=[3, 2], scale=F32, lse_base2=True)
    # One block goes round its ring within a request, and from one request to the next.
    for (dtype, cache), invariant in product(
        [(BF16, BF16), (BF16, E4M3), attention.FP8_QUERIES], (False, True)
    ):
        name = f"{dtypes_name(dtype, cache)}-round-the-ring" + "-invariant" * invariant
        lengths = [330, 1, 70] if invariant else [330] * 12 + [1, 70]
        yield case(name, lengths, dtype=dtype, cache=cache, heads=4, batch_invariant=invariant, sanitize=True)


def addressing_cases():
    for page_size, table in [(1, "block"), (3, "flat"), (48, "block"), (64, "flat")]:
        yield case(f"{table}-page{page_size}", RAGGED, table=table, page_size=page_size)
    yield case("no-seq-lens", RAGGED, table="flat", page_size=1, seq_lens=None)
    yield case("int64", RAGGED, table="flat", index=torch.int64, heads=4, q_lens=[2, 0, 1])
    yield case("two-caches", RAGGED, caches=2)
    yield case("two-fp8-caches", RAGGED, caches=2, cache=E4M3, scale=BF16)


def option_cases():
    yield case("base2", RAGGED, lse_base2=True)
    yield case("sm-scale-zero", RAGGED, sm_scale=0.0)
    yield case("sm-scale-negative", RAGGED, sm_scale=-0.1, scale=F16)
    yield case("causal", [66, 5], q_lens=[4, 1], heads=5, spare_tokens=2, sanitize=True)
    yield case("causal-32", [80], q_lens=[32], heads=1, cache=E5M2)
    yield case("chunk", [9, 80], q_lens=[1, 50], heads=3, size=256)
    yield case("tree-128", [140], q_lens=[128], heads=1, size=256, mask="tree")
    yield case("causal-more-queries-than-keys", [2, 0], q_lens=[4, 1], heads=2)
    yield case("tree", [130, 9], q_lens=[7, 3], heads=2, mask="tree")
    yield case("any-mask", [5, 3], q_lens=[5, 2], heads=2, mask="any")
    yield case("tokens-but-no-requests", [], q_lens=[], spare_tokens=3)


def large_cases():
    shapes = {
        "trace64": (TRACES["trace64"], {"table": "flat", "page_size": 1, "seq_lens": None}),
        "trace64-heads128": (TRACES["trace64"], {"heads": 128, "page_size": 64}),
        "trace64-heads128-e4m3": (TRACES["trace64"], {"heads": 128, "cache": E4M3, "scale": F32}),
        "trace16-2-queries": (TRACES["trace16"], {"q_lens": [2] * 16, "caches": 2}),
        "trace16-heads128-tree": (TRACES["trace16"], {"heads": 128, "q_lens": [8, 3] * 8, "mask": "tree"}),
        "chunk-among-decodes": ([2000, *TRACES["trace16"]], {"q_lens": [300] + [1] * 16}),
        "1x128k": ([131072], {}),
        "1x128k-invariant": ([131072], {"batch_invariant": True}),
    }
    for name, (lengths, parameters) in shapes.items():
        yield case(name, lengths, large=True, **parameters)


def contract_cases():
    for op, make in [(OP, typical), (f"{OP}_out", with_out(typical))]:
        yield Case(op, "typical", make, batch=2)
        yield Case(op, "empty", make, batch=0)
    for name, parameters in {"strided": {"strided": True}, "no-lse": {"lse": False}}.items():
        yield Case(f"{OP}_out", name, with_out(latent), lengths=[150, 0, 4], **parameters)


CASES = [
    *kernel_cases(),
    *length_cases(),
    *addressing_cases(),
    *option_cases(),
    *large_cases(),
    *contract_cases(),
]
