"""Cases of the rope family. Widths that are multiples of 16 are turned by vectors, the rest by elements."""

from itertools import product

import torch

from cases import attention_inputs
from cases.attention import DTYPES, dtypes_name
from cases.case import Case
from support.tensors import BF16, E4M3, F16, F32, FLOATS, short_name

# Head sizes and rotary widths
SHAPES = [(8, 2), (8, 8), (16, 16), (72, 64), (72, 72), (80, 20), (96, 96), (256, 64), (512, 510), (512, 512)]


def table(positions, width, device="cpu"):
    """Llama's angles, in float64."""
    frequencies = 10000 ** -torch.arange(0, width, 2, dtype=torch.float64, device=device).div(width)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rope(random, batch=3, heads=(6, 2), head_size=64, width=None, dtype=BF16, table_dtype=F32, **options):
    q, k = (random.normal((batch, count, head_size), dtype) if count else None for count in heads)
    cos_sin = table(50, width or head_size, random.device).to(table_dtype)
    return {"q": q, "k": k, "cos_sin": cos_sin, "positions": random.integers((batch,), 0, 50), **options}


def rope_append(
    random,
    batch=7,
    heads=(6, 2),
    head_size=64,
    dtype=BF16,
    cache=None,
    layout="token-major",
    scales=None,
    norms=(),
    norm_dtype=None,
    **rotation,
):
    """v spans FP8's range and more, and some slots do not exist."""
    shape = {"batch": batch, "head_size": head_size, "dtype": dtype}
    args = attention_inputs.append(
        random, kv_heads=heads[1], cache=cache, layout=layout, scales=scales, **shape
    )
    weights = {f"{name}_norm": random.normal((head_size,), norm_dtype or dtype) for name in norms}
    return args | rope(random, heads=heads, **shape, **rotation) | weights


def shared_cases(op, make, **everything):
    def case(name, **parameters):
        return Case(op, name, make, **parameters)

    for dtype, width, interleaved in product(FLOATS, (32, 24), (False, True)):
        name = f"{short_name(dtype)}-r{width}" + "-interleaved" * interleaved
        yield case(name, dtype=dtype, width=width, interleaved=interleaved, sanitize=not interleaved)
    for (head_size, width), interleaved in product(SHAPES, (False, True)):
        name = f"d{head_size}-r{width}" + "-interleaved" * interleaved
        yield case(name, batch=3, head_size=head_size, width=width, interleaved=interleaved, **everything)
    for table_dtype, width in product((F16, BF16), (64, 20)):
        yield case(f"{short_name(table_dtype)}-table-r{width}", table_dtype=table_dtype, width=width)
    for heads in [(1, 1), (16, 16), (17, 33)]:
        yield case(f"h{heads[0]}-{heads[1]}", batch=3, heads=heads, head_size=128, **everything)
    yield case("typical", batch=4, **everything)
    yield case("empty", batch=0, **everything)
    yield case("2048-tokens", batch=2048, heads=(32, 8), head_size=128, large=True, **everything)
    yield case("70000-tokens", batch=70000, heads=(1, 1), large=True)


def append_cases():
    def case(name, **parameters):
        return Case("rope_append_kv", name, rope_append, **parameters)

    for (dtype, cache), scales in product(DTYPES, (None, "head")):
        name = f"{dtypes_name(dtype, cache)}-{scales or 'no'}-scales"
        yield case(name, dtype=dtype, cache=cache, scales=scales, norms="qk", sanitize=bool(scales))
    for layout in attention_inputs.LAYOUTS:
        yield case(layout, layout=layout, cache=E4M3, scales="scalar")
    for norms, norm_dtype in [("q", F32), ("k", F16)]:
        yield case(f"{norms}-norm-alone", norms=norms, norm_dtype=norm_dtype, norm_eps=0.5)


CASES = [
    *shared_cases("rope", rope),
    Case("rope", "no-k", rope, heads=(6, 0)),
    *shared_cases("rope_append_kv", rope_append, norms="qk", scales="head"),
    *append_cases(),
]
