"""Cases of decoder_layers. A stage holds 1 KB of each of 16 rows, and a pass along K two stages."""

import math

import torch

from cases import attention_inputs, rope
from cases.case import Case
from decodeops import formats
from support.tensors import BF16, E4M3, E5M2, F16, F32, short_name

FORMATS = ("16", "int4", "int4-zeros", "fp4", "fp8-blocks", "fp8-rows")
SIDES = ("weights", "scales", "zeros", "alphas")


def matrix(random, kind, shape, dtype, group_size, gain):
    """A weight with its scales, zeros and alpha, under which a unit input gives outputs of about `gain`."""
    *outer, k = shape
    size = gain / math.sqrt(k)
    if kind == "16":
        return (random.normal(shape) * size / 1.4).to(dtype), None, None, None
    if kind.startswith("int4"):
        codes = random.integers((math.prod(outer), k), -7, 8, torch.int8)
        groups = (*outer, math.ceil(k / group_size))
        zeros = random.integers(groups, -2, 3, torch.int8) if kind == "int4-zeros" else None
        scales = random.uniform(groups, size / 6, size / 3, dtype)
        return formats.pack_int4(codes).view(*outer, -1), scales, zeros, None
    if kind == "fp4":
        codes = random.integers((*outer, k // 2), 0, 256, torch.uint8)
        return (
            codes,
            random.uniform((*outer, k // 16), 1, 3, E4M3),
            None,
            random.uniform((), size / 7, size / 5),
        )
    codes = (8 * random.normal(shape)).to(E4M3)
    if kind == "fp8-rows":
        return codes, None, None, random.uniform(outer, size / 16, size / 8)
    blocks = (*outer[:-1], math.ceil(outer[-1] / 128), math.ceil(k / 128))
    return codes, random.uniform(blocks, size / 16, size / 8), None, None


def layers(
    random,
    lengths=(40, 7),
    count=2,
    hidden=128,
    inner=256,
    heads=(4, 2),
    head_size=64,
    dtype=BF16,
    kinds=("int4",),
    experts=None,
    bias=False,
    head_norms=False,
    cache_scales=None,
    rotary_width=None,
    q_lens=None,
    cache=None,
    table="block",
    page_size=16,
    layout="token-major",
    width=0,
    **options,
):
    """The weights take the formats in `kinds` by turns. What must not be read of the caches is NaN."""
    window = {"window": options["window"]} if "window" in options else {}
    shape = {"heads": heads, "head_size": head_size, "dtype": dtype, "cache": cache, "page_size": page_size}
    paged = attention_inputs.decode(
        random, list(lengths), table=table, q_lens=q_lens, width=width, **shape, **window
    )
    pages = (
        paged["kv_indices"]
        if table == "block"
        else paged["kv_indices"].tensor_split(paged["kv_indptr"][1:-1].tolist())
    )
    positions, slots = [], []
    for own_pages, length, new in zip(pages, lengths, q_lens or [1] * len(lengths), strict=False):
        for position in range(length - new, length):  # A request without keys is padding
            positions.append(max(position, 0))
            slots.append(
                int(own_pages[position // page_size]) * page_size + position % page_size
                if position >= 0
                else -1
            )

    def caches():
        unread = paged["k_cache"].float().isnan()
        pair = (random.normal(unread.shape).masked_fill_(unread, math.nan).to(cache or dtype) for _ in "kv")
        return attention_inputs.lay_out(*pair, layout)

    queries, stack = heads[0] * head_size, (experts,) if experts else ()
    shapes = [((queries + 2 * heads[1] * head_size, hidden), 1), ((hidden, queries), 1)]
    shapes += [((experts, hidden), 2)] if experts else []
    shapes += [((*stack, 2 * inner, hidden), 1), ((*stack, hidden, inner), 1)]
    pairs = [caches() for _ in range(count)]
    matrices = [
        matrix(random, kinds[i % len(kinds)], shape, dtype, options.get("group_size", 128), gain)
        for i, (shape, gain) in enumerate(shapes * count)
    ]
    scale_shape = {None: None, "tensor": (1,), "head": (heads[1],)}[cache_scales]
    return {
        "x": random.normal((len(slots), hidden), dtype),
        "k_caches": [k for k, _ in pairs],
        "v_caches": [v for _, v in pairs],
        "norms": [random.uniform((hidden,), 0.5, 1.5, dtype) for _ in range(2 * count)],
        **{name: [each[i] for each in matrices] for i, name in enumerate(SIDES)},
        "biases": [random.uniform(shape[:-1], -0.5, 0.5, dtype) for shape, _ in shapes * count if bias],
        "head_norms": [random.uniform((head_size,), 0.5, 1.5, dtype) for _ in range(2 * count * head_norms)],
        "cache_scales": [random.uniform(scale_shape, 0.5, 1.2) for _ in range(2 * count) if cache_scales],
        "cos_sin": rope.table(max([128, *lengths]), rotary_width or head_size, random.device).to(F32),
        "positions": torch.tensor(positions, dtype=torch.int64, device=random.device),
        "slots": torch.tensor(slots, dtype=torch.int64, device=random.device),
        **{
            name: paged[name] for name in ("kv_indptr", "kv_indices", "seq_lens", "q_indptr") if name in paged
        },
        "group_size": 128,
        **options,
    }


def typical(random, batch):
    """Shapes stay the same from seed to seed while the lengths move."""
    lengths = (3 + random.permutation(batch) * 29 % 90).tolist()
    tensors = {
        "bias": True,
        "head_norms": True,
        "cache_scales": "head",
        "table": "flat",
        "q_lens": [1] * batch,
    }
    return layers(
        random, lengths, 1, inner=128, heads=(2, 1), kinds=("int4-zeros", "fp4"), window=70, **tensors
    )


def cases():
    def case(name, make=layers, **parameters):
        return Case("decoder_layers", name, make, **parameters)

    for kind in FORMATS:
        for dtype in (BF16, F16):
            name, shared = f"{short_name(dtype)}-{kind}", {"dtype": dtype, "kinds": (kind,), "count": 1}
            yield case(
                name,
                **shared,
                sanitize=kind == "int4-zeros",
                gate_layout="interleaved" if dtype == BF16 else None,
            )
        long_rows = 2176 * {"16": 1, "fp8": 2}.get(kind.split("-")[0], 4)
        yield case(
            f"{kind}-long-rows", dtype=F16, kinds=(kind,), count=1, inner=long_rows, lengths=[9], bias=True
        )
        yield case(
            f"{kind}-experts",
            dtype=F16,
            kinds=(kind,),
            experts=16,
            top_k=3,
            inner=128,
            bias=kind == "16",
            sanitize=kind == "16",
        )
    yield case(
        "wide", dtype=F16, kinds=("16",), hidden=1344, inner=192, heads=(2, 1), count=1, lengths=[5, 3, 4]
    )
    yield case("wide-alone", dtype=F16, kinds=("16",), hidden=1344, inner=1728, count=1, lengths=[5])
    # A block has so many gates that they are dealt out in turn, and that its stages are used again.
    dealt = {"dtype": F16, "hidden": 64, "lengths": [20], "sanitize": True}
    yield case("dealt-gates", **dealt, kinds=("int4-zeros",), inner=8704)
    yield case("dealt-experts", **dealt, inner=640, experts=16, top_k=7, count=1)
    yield case("dealt-experts-with-biases", **dealt, inner=640, experts=16, top_k=7, count=1, bias=True)
    yield case("short-groups", dtype=F16, kinds=("int4-zeros",), group_size=32, hidden=96, inner=160)
    yield case("ragged-groups", dtype=F16, kinds=("int4-zeros",), hidden=320, inner=352, count=1)
    yield case("mixed-formats", dtype=F16, kinds=FORMATS[1:], count=3, lengths=[20])
    yield case("7-layers", dtype=F16, count=7, lengths=[70], inner=128, heads=(2, 1), sanitize=True)
    yield case("50-layers", dtype=F16, count=50, large=True)
    yield case(
        "5-layers-of-experts",
        dtype=F16,
        count=5,
        lengths=[20],
        inner=64,
        experts=16,
        top_k=1,
        renormalize=True,
    )
    yield case("256-experts", dtype=F16, count=1, lengths=[20], hidden=64, inner=32, experts=256, top_k=10)
    for kind, inner in (("int4", 768), ("int4-zeros", 2304), ("fp8-blocks", 1664), ("fp8-blocks", 768)):
        long_rows = {"kinds": (kind,), "inner": inner, "lengths": [5, 3, 4], "experts": 16, "top_k": 3}
        yield case(f"{kind}-experts-of-{inner}", dtype=F16, count=1, **long_rows, bias=True)
    yield case("8-tokens", dtype=F16, count=1, lengths=[5, 1, 0, 90, 17, 16, 33, 2], head_norms=True)
    yield case("drafts", dtype=F16, count=1, lengths=[3, 200], q_lens=[3, 5], table="flat", page_size=1)
    yield case("drafts-in-a-window", dtype=F16, count=1, lengths=[30], q_lens=[8], window=5)
    yield case("long", dtype=F16, count=1, lengths=[1500], heads=(2, 1), head_size=128, sanitize=True)
    yield case("long-window", dtype=F16, count=1, lengths=[1500, 9], window=1203, page_size=7)
    yield case("12-heads-a-group", dtype=F16, count=1, heads=(12, 1), lengths=[700])
    yield case("ungrouped-heads", dtype=F16, count=1, heads=(8, 8), head_size=32, lengths=[20, 700, 3])
    yield case(
        "d96-r64", dtype=F16, count=1, head_size=96, rotary_width=64, head_norms=True, lengths=[700, 9]
    )
    for dtype, head_size in ((BF16, 128), (F16, 64)):
        fp8 = {"cache": E4M3, "cache_scales": "head", "lengths": [700, 9], "sanitize": True}
        yield case(f"{short_name(dtype)}-e4m3", dtype=dtype, head_size=head_size, count=1, **fp8)
    for layout in attention_inputs.LAYOUTS[1:]:
        yield case(layout, dtype=F16, count=1, layout=layout)

    # These take the separate kernels.
    yield case("9-tokens", dtype=F16, lengths=range(1, 10), bias=True, head_norms=True)
    yield case("20-tokens-of-experts", dtype=F16, lengths=[25], q_lens=[20], experts=16, top_k=2, inner=64)
    yield case("6-experts", dtype=F16, experts=6, top_k=2, inner=64)
    yield case("d256", dtype=F16, count=1, heads=(2, 1), head_size=256)
    yield case("e5m2", count=1, cache=E5M2, cache_scales="tensor")

    real = {"large": True, "dtype": F16, "count": 4}
    llama = {"hidden": 4096, "inner": 14336, "heads": (32, 8), "head_size": 128}
    yield case("llama-8b", **real, **llama, lengths=[9000], kinds=("int4-zeros",))
    yield case("llama-8b-fp8", **real, **llama, lengths=range(300, 308), kinds=("fp8-blocks",), cache=E4M3)
    yield case(
        "qwen-0.5b", **real, hidden=896, inner=4864, heads=(14, 2), lengths=[320], q_lens=[6], bias=True
    )
    mixture = {"hidden": 2048, "inner": 768, "heads": (32, 4), "head_size": 128, "experts": 32, "top_k": 8}
    yield case("qwen-moe", **real, **mixture, lengths=[320, 5, 2000], head_norms=True, renormalize=True)
    yield case("typical", typical, batch=4)
    yield case("empty", lengths=[], count=1)
    yield case("no-layers", count=0)


CASES = list(cases())
