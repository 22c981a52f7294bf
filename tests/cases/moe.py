"""Cases of the moe family.

A lane of `moe_route` holds 4, 8, 16 or 32 experts. A block of `moe_align` places 1024 pairs, a warp of
`moe_permute` copies 128 words, and a block of `moe_combine` sums 1024 columns, 8 choices at a time.
"""

from itertools import product

import torch

from cases.case import Case
from decodeops import reference
from support.tensors import BF16, E4M3, F16, F32, FLOATS, short_name

DEEPSEEK = {"experts": 256, "bias": F32, "sigmoid": True, "renormalize": True, "groups": 8, "top_groups": 4}


def logits(random, batch=5, experts=128, top_k=8, dtype=F32, bias=None, levels=None, **options):
    """Arguments of `moe_route`. `bias` is a dtype. With `levels`, the logits take only so many values."""
    shape = (batch, experts)
    values = random.integers(shape, -levels // 2, levels // 2) if levels else random.normal(shape)
    args = {"logits": values.to(dtype), "top_k": top_k, **options}
    if bias:
        args["bias"] = random.uniform((experts,), -0.1, 0.1, bias)
    return args


def without_near_ties(random, args):
    """Leaves out the tokens whose choice a few fp32 roundoffs of score + bias could change."""

    def choice(noise):
        exact = {"logits": args["logits"].double(), "bias": args["bias"].double() + noise}
        return reference.moe_route(**args | exact)[1]

    shaken = torch.stack([choice(random.uniform(args["bias"].shape, -2e-6, 2e-6)) for _ in range(16)])
    return args | {"logits": args["logits"][(shaken == choice(0)).all(dim=2).all(dim=0)]}


def clear_logits(random, **parameters):
    return without_near_ties(random, logits(random, **parameters))


def choices(random, batch=5, top_k=8, num_experts=128, spread=None, index=torch.int32, **options):
    """Arguments of `moe_align`. Ids lie in the range `spread`, or else are those of the local experts."""
    first = options.get("first_expert", 0)
    ids = random.integers((batch, top_k), *(spread or (first, first + num_experts)), index)
    return {"expert_ids": ids, "num_experts": num_experts, **options}


def _aligned(random, batch, top_k, block_size):
    """The pairs and rows of 6 local experts among 8."""
    ids = random.integers((batch, top_k), 0, 8)
    return reference.moe_align(ids, 6, first_expert=1, block_size=block_size)[1:3]


def tokens(random, batch=5, columns=264, top_k=2, dtype=BF16, block_size=4, index=torch.int32):
    """Arguments of `moe_permute`."""
    pairs, _ = _aligned(random, batch, top_k, block_size)
    x = random.integers((batch, columns), -127, 128, dtype) if dtype == torch.int8 else None
    x = random.normal((batch, columns), dtype) if x is None else x
    return {"x": x, "pairs": pairs.to(index), "top_k": top_k}


def results(
    random, batch=5, columns=264, top_k=8, dtype=BF16, weights=F32, index=torch.int32, residual=False
):
    """Arguments of `moe_combine`, with NaN in the rows that hold no pair. No `index` means no `rows`."""
    args = {"routing_weights": random.uniform((batch, top_k), -1, 1, weights)}
    if residual:
        args["residual"] = random.normal((batch, columns), dtype)
    if not index:
        return args | {"y": random.normal((batch * top_k, columns), dtype)}
    pairs, rows = _aligned(random, batch, top_k, block_size=2)
    y = random.normal((len(pairs), columns), dtype).masked_fill((pairs == rows.numel())[:, None], torch.nan)
    return args | {"y": y, "rows": rows.to(index)}


def route_cases():
    def case(name, **parameters):
        return Case("moe_route", name, logits, **parameters)

    for experts in (1, 8, 60, 128, 129, 256, 384, 513, 1024):
        sizes = {"experts": experts, "top_k": min(experts, 8)}
        yield case(f"e{experts}", **sizes, sanitize=experts in (60, 129, 384, 513))
        yield case(f"e{experts}-bias", **sizes, sigmoid=True, bias=F32)
    for sigmoid, renormalize, bias in product((False, True), (False, True), (None, BF16)):
        name = ("sigmoid" if sigmoid else "softmax") + "-renormalize" * renormalize + "-bias" * bool(bias)
        yield case(name, sigmoid=sigmoid, renormalize=renormalize, bias=bias, scale=2.5)
    for dtype in (F16, BF16):
        yield case(short_name(dtype), dtype=dtype)
    for (experts, groups, top_groups), bias in product(
        [(160, 8, 3), (6, 2, 1), (32, 32, 5), (96, 16, 2), (1024, 4, 4), (1024, 32, 1)], (None, F32)
    ):
        name = f"e{experts}-{top_groups}-of-{groups}-groups" + "-bias" * bool(bias)
        yield case(name, experts=experts, top_k=3, groups=groups, top_groups=top_groups, bias=bias)
    yield case("ties", levels=4, experts=200, top_k=32)
    yield case("tied-groups", levels=40, experts=160, groups=8, top_groups=3)
    yield case("most-choices", top_k=29, shared_experts=3, renormalize=True)
    yield case("typical", batch=6, **DEEPSEEK, shared_experts=1, scale=2.5, sanitize=True)
    yield case("empty", batch=0, **DEEPSEEK)
    yield case("70000-tokens", batch=70000, dtype=BF16, renormalize=True, large=True)
    yield Case("moe_route", "deepseek", clear_logits, batch=4096, **DEEPSEEK, large=True)


def align_cases():
    def case(name, **parameters):
        return Case("moe_align", name, choices, **parameters)

    for (batch, top_k), block_size in product([(1, 1), (1, 8), (11, 3), (128, 8), (205, 5)], (1, 16)):
        name = f"t{batch}-k{top_k}-block{block_size}"
        yield case(name, batch=batch, top_k=top_k, block_size=block_size, sanitize=batch in (11, 205))
    for experts in (1, 31, 32, 33, 257, 1024):
        yield case(f"e{experts}", batch=20, num_experts=experts, block_size=3, spread=(-1, experts + 1))
    yield case("three-blocks", batch=300, top_k=9, num_experts=9, first_expert=4, spread=(-1, 16))
    yield case("one-busy-expert", batch=160, spread=(7, 8), block_size=64)
    yield case("none-local", spread=(128, 256), block_size=4)
    yield case("largest-block", num_experts=3, block_size=1024)
    everything = {"num_experts": 12, "first_expert": 4, "spread": (-1, 20), "block_size": 4}
    yield case("typical", batch=6, **everything)
    yield case("empty", batch=0, **everything)
    yield case("prefill", batch=16384, top_k=9, num_experts=257, block_size=128, large=True)
    yield case("most-pairs", batch=2**15, top_k=32, num_experts=1024, index=torch.int64, large=True)


def permute_cases():
    def case(name, **parameters):
        return Case("moe_permute", name, tokens, **parameters)

    for dtype, columns in product((BF16, F32, E4M3, torch.int8), (1, 130, 2064)):
        name = f"{str(dtype).removeprefix('torch.')}-h{columns}"
        yield case(name, dtype=dtype, columns=columns, sanitize=dtype == BF16)
    for top_k in (1, 9, 32):
        yield case(f"k{top_k}", top_k=top_k, block_size=1, index=torch.int64)
    yield case("typical", batch=6)
    yield case("empty", batch=0)
    yield case("1024x7168", batch=1024, columns=7168, top_k=8, large=True)
    yield case("longest-row", batch=2, columns=2**20 - 1, dtype=E4M3, large=True)


def combine_cases():
    def case(name, **parameters):
        return Case("moe_combine", name, results, **parameters)

    for dtype, residual in product(FLOATS, (False, True)):
        name = short_name(dtype) + "-residual" * residual
        yield case(name, dtype=dtype, weights=dtype, residual=residual, sanitize=residual)
    for top_k in (1, 7, 9, 32):
        yield case(f"k{top_k}", top_k=top_k, index=torch.int64)
        yield case(f"k{top_k}-in-order", top_k=top_k, index=None)
    for columns in (8, 1024, 1032):
        yield case(f"h{columns}", batch=2, columns=columns)
    yield case("typical", batch=6, top_k=3, residual=True)
    yield case("empty", batch=0, top_k=3, residual=True)
    yield case("1024x7168", batch=1024, columns=7168, residual=True, large=True)


CASES = [*route_cases(), *align_cases(), *permute_cases(), *combine_cases()]
