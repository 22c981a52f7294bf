"""Cases of the sampling family: rows that fit a thread, a block or neither, and the values that tie."""

import math
from itertools import product

import torch

from cases.case import Case
from support.tensors import BF16, F16, F32, FLOATS, embedded, short_name


def logits(random, batch=3, columns=1000, dtype=F32, aligned=True):
    values = random.normal((*((batch,) if isinstance(batch, int) else batch), columns), dtype)
    return {"logits": values if aligned else embedded(values, aligned=False)}


def awkward_logits(random, columns, dtype):
    """A row for each way in which a comparison can go wrong, with the winner anywhere."""

    def row(rest, *planted):
        values = torch.zeros(columns, device=random.device) + rest
        places = random.integers((len(planted),), 0, columns).sort().values
        for place, value in zip(places.tolist(), planted, strict=True):
            values[place] = value
        return values

    inf, nan, tiniest = math.inf, math.nan, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    noise = random.uniform((columns,), -2, -1)
    rows = [noise, row(1.0), row(nan), row(-inf), row(inf), row(-inf, torch.finfo(dtype).min)]
    rows += [row(noise, 3, 3, 3), row(noise, inf, inf), row(noise, inf, nan, nan), row(noise, -nan, nan, inf)]
    rows += [row(noise, -0.0, 0.0), row(noise, 0.0, -0.0), row(0.0, tiniest)]
    for place in (0, -1):
        rows.append(row(-inf))
        rows[-1][place] = -5
    return {"logits": torch.stack(rows).to(dtype)}


def argmax_cases():
    for dtype in FLOATS:
        name = short_name(dtype)
        for columns, aligned in product((1, 3, 8, 33, 1025, 40003), (True, False)):
            shape = {"columns": columns, "dtype": dtype, "aligned": aligned}
            suffix = f"v{columns}" + "-misaligned" * (not aligned)
            yield Case("argmax", f"{name}-{suffix}", logits, sanitize=columns in (33, 40003), **shape)
        for columns in (5, 777, 20001):
            yield Case("argmax", f"{name}-awkward{columns}", awkward_logits, columns=columns, dtype=dtype)
        yield Case(
            "argmax", f"{name}-one-long-row", logits, batch=(), columns=151936, dtype=dtype, sanitize=True
        )
        yield Case("argmax", f"{name}-awkward151937", awkward_logits, columns=151937, dtype=dtype, large=True)
    yield Case("argmax", "3d", logits, batch=(2, 3))
    yield Case("argmax", "many-rows", logits, batch=150, columns=50, dtype=BF16)
    yield Case("argmax", "typical", logits, batch=4)
    yield Case("argmax", "empty", logits, batch=0)
    yield Case("argmax", "64x151936", logits, batch=64, columns=151936, large=True)
    yield Case("argmax", "70000x17", logits, batch=70000, columns=17, large=True)


# Rows of (top_k, top_p, min_p). Between them they take every route: lists, histograms, and both in turn.
FILTERS = [(50, 0.9, 0), (0, 0.9, 0), (1500, 0.7, 0.001), (0, 1, 0.05), (5, 1, 0.3), (0, 1, 0), (300, 1, 0)]
FILTERS += [(1, 0.5, 0), (-1, 0.3, 0.01), (2**30, 0.999, 0), (7, 0, 0)]

# Logits that crowd a histogram's bins in different ways.
SHAPES = {
    "normal": lambda random, shape: random.normal(shape) / 4,
    "peaked": lambda random, shape: 20 + 2 * random.normal(shape),
    "flat": lambda random, shape: torch.full(shape, -3.0, device=random.device),
    "tied": lambda random, shape: random.integers(shape, -1, 2) * random.integers(shape, -1, 2).float(),
    "narrow": lambda random, shape: random.uniform(shape, -1e-3, 1e-3) + (random.uniform(shape) < 1e-3),
    "sorted": lambda random, shape: random.uniform(shape, -9, 0).sort().values,
    "masked": lambda random, shape: random.normal(shape).where(random.uniform(shape) < 0.02, -math.inf),
}


def filters(random, batch):
    top_k, top_p, min_p = torch.tensor(FILTERS, device=random.device)[torch.arange(batch) % len(FILTERS)].T
    return {"top_k": top_k.int(), "top_p": top_p.contiguous(), "min_p": min_p.contiguous()}


def values(random, batch, columns, dtype, shape, as_probs):
    """Probabilities do not add up to 1, which keeps them within fp16's range."""
    if shape == "awkward":
        return awkward_logits(random, columns, dtype)["logits"]
    rows = SHAPES[shape](random, (batch, columns))
    return ((rows - rows.amax(dim=1, keepdim=True)).exp() * 0.7 if as_probs else rows).to(dtype)


def draws(random, batch=11, columns=1000, dtype=F32, shape="normal", from_probs=False, seed_bits=63):
    rows = values(random, batch, columns, dtype, shape, from_probs)
    batch = len(rows)
    seeds, offsets = random.integers((2, batch), -(2**seed_bits), 2**seed_bits - 1)
    temperature = random.uniform((batch,), 0.5, 1.5).where(random.uniform((batch,)) < 0.7, 1)
    settings = {"temperature": temperature, **filters(random, batch), "from_probs": from_probs}
    return {"logits": rows, "seeds": seeds, "offsets": offsets, **settings}


def probs(random, batch=11, columns=1000, dtype=F32, shape="normal"):
    rows = values(random, batch, columns, dtype, shape, as_probs=True)
    return {"probs": rows, **filters(random, len(rows))}


def filter_cases(op, make, suffix="", **options):
    def case(name, **parameters):
        return Case(op, name + suffix, make, **parameters, **options)

    for shape in SHAPES:
        yield case(shape, shape=shape, columns=2003, sanitize=shape == "tied")
        for batch in (11, 64, 140):  # Clusters and blocks of different sizes
            yield case(f"{shape}-{batch}x151936", shape=shape, batch=batch, columns=151936, large=True)
    for dtype in FLOATS:
        name = short_name(dtype)
        yield case(f"{name}-awkward", shape="awkward", columns=777, dtype=dtype)
        yield case(f"{name}-v1100001", columns=1100001, dtype=dtype, large=True)
    for columns in (1, 2, 7):
        yield case(f"v{columns}", columns=columns, dtype=F16)
    yield case("cluster", batch=3, columns=17000, dtype=BF16, sanitize=True)
    yield case("many-tiles-to-a-warp", batch=7, columns=33002)  # In the emulator
    yield case("more-tiles-than-threads", batch=3, columns=530001, large=True, sanitize=True)
    yield case("awkward-v50257", shape="awkward", columns=50257, large=True)


def masks(random, batch=4, columns=1000, dtype=F32, words=None, indices=None, aligned=True):
    """Words that allow all, none or some of their tokens."""
    shape = (batch, words or math.ceil(columns / 32))
    mixed, uniform = random.integers(shape, -(2**31), 2**31), random.integers(shape, -1, 1)
    bitmask = mixed.where(random.uniform(shape) < 0.5, uniform).int()
    args = {**logits(random, batch, columns, dtype, aligned), "bitmask": bitmask}
    return args | ({"indices": random.permutation(batch)[:indices]} if indices is not None else {})


def bitmask_cases():
    op = "apply_token_bitmask"
    for dtype, columns, aligned in product(FLOATS, (1, 33, 5000), (True, False)):
        name = f"{short_name(dtype)}-v{columns}" + "-misaligned" * (not aligned)
        yield Case(op, name, masks, columns=columns, dtype=dtype, aligned=aligned, sanitize=dtype != F16)
    for dtype in (
        F32,
        BF16,
    ):  # Rows start at every place in a vector, and their last token needs a block more
        yield Case(op, f"{short_name(dtype)}-v4095", masks, batch=8, columns=4095, dtype=dtype)
    yield Case(op, "short-mask", masks, words=30)
    yield Case(op, "long-mask", masks, words=40)
    yield Case(op, "no-indices-left", masks, indices=0)
    yield Case(op, "typical", masks, indices=3)
    yield Case(op, "empty", masks, batch=0)
    yield Case(op, "64x151936", masks, batch=64, columns=151936, dtype=BF16, large=True)
    yield Case(op, "70000x17", masks, batch=70000, columns=17, large=True)


CASES = [
    *argmax_cases(),
    *filter_cases("sample", draws),
    *filter_cases("sample", draws, "-from-probs", from_probs=True),
    Case("sample", "typical", draws, batch=4, columns=300, seed_bits=31),
    Case("sample", "empty", draws, batch=0),
    *filter_cases("renorm_probs", probs),
    Case("renorm_probs", "typical", probs, batch=4, columns=300),
    Case("renorm_probs", "empty", probs, batch=0),
    *bitmask_cases(),
]
