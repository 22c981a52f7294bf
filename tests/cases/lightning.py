"""Cases of the lightning family. A block takes 32 columns of a state, or 128 where there are many heads."""

from itertools import product

import torch

from cases.case import Case
from support.tensors import BF16, F16, F32, FLOATS, poisoned, short_name


def step(random, batch=3, heads=2, sizes=(40, 72), dtype=BF16, slope_dtype=F32, slots=None, in_place=True):
    """`slots` is their dtype. The slots of a pool that no request has are NaN."""
    key_size, value_size = sizes
    q, k, v = (random.normal((batch, heads, size), dtype) for size in (key_size, key_size, value_size))
    pool = (batch + 2 if slots else batch, heads, *sizes)
    chosen = random.permutation(pool[0])[:batch]
    past = poisoned(pool, F32, random.device)
    past[chosen] = random.normal((batch, *pool[1:]))
    return {
        "out": poisoned(v.shape, dtype, random.device),
        "state": past if in_place else random.normal(pool),
        "q": q,
        "k": k,
        "v": v,
        "slopes": random.uniform((heads,), -10, 2).exp2().to(slope_dtype),
        "slots": chosen.to(slots) if slots else None,
        "past_state": None if in_place else past,
    }


def case(name, **parameters):
    return Case("lightning_attention_decode", name, step, **parameters)


def cases():
    for dtype, slots, in_place in product(FLOATS, (None, torch.int32), (True, False)):
        name = short_name(dtype) + "-slots" * bool(slots) + "-in-place" * in_place
        yield case(name, dtype=dtype, slots=slots, in_place=in_place, sanitize=bool(slots) == in_place)
    for sizes in [(8, 8), (8, 512), (512, 8), (32, 32), (64, 40), (96, 96), (128, 128), (264, 24)]:
        yield case(f"k{sizes[0]}-v{sizes[1]}", batch=2, sizes=sizes, sanitize=sizes == (512, 8))
    for slope_dtype in (F16, BF16):
        yield case(f"{short_name(slope_dtype)}-slopes", slope_dtype=slope_dtype)
    for dtype in FLOATS:
        yield case(f"{short_name(dtype)}-wide", batch=5, heads=32, sizes=(8, 256), dtype=dtype, sanitize=True)
    wide = {"sizes": (128, 128), "slots": torch.int32, "in_place": False}
    yield case("wide-k128", batch=8, heads=3, **wide)  # Enough strips for the emulator, and then for a GPU
    yield case("wide-k128-320-strips", batch=10, heads=32, large=True, sanitize=True, **wide)
    yield case("one-head", batch=1, heads=1)
    yield case("typical", batch=4, heads=3, slots=torch.int64, in_place=False)
    yield case("empty", batch=0, slots=torch.int64)
    yield case("8x64-d128", batch=8, heads=64, sizes=(128, 128), slots=torch.int32, large=True)
    yield case("k512-v512", sizes=(512, 512), dtype=F32, large=True)
    yield case("70000-requests", batch=70000, heads=1, sizes=(8, 8), large=True)


CASES = list(cases())
