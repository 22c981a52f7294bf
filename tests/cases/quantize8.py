"""Cases of the 8-bit quantisers.

A team is up to a warp, or else a block of up to 1024 threads. A thread holds four octets. A small, dense call
with groups of 128 or a given scale has a kernel of its own, if it is a whole number of such groups.
"""

from itertools import product

from cases.case import Case
from cases.gemv import outer_shape
from support.tensors import BF16, FLOATS, short_name

OPS = ("quantize_fp8", "quantize_int8")
SCALINGS = {
    "rows": {},
    "groups": {"group_size": 128},
    "tensor": {"per_tensor": True},
    "given": {"scale": (1,)},
}


def activations(random, batch=5, k=392, dtype=BF16, scale=None, spread=3, **options):
    """Octets are 2^-spread to 2^spread in size. `scale` is a shape: its value lets the largest saturate."""
    octets = (*outer_shape(batch), k // 8)
    sizes = random.uniform((*octets, 1), -spread, spread).exp2()
    args = {"x": (random.normal((*octets, 8)) * sizes).flatten(-2).to(dtype), **options}
    if scale is not None:
        args["scale"] = random.uniform(scale, 0.02, 0.05)
    return args


def cases_of(op):
    def case(name, **parameters):
        return Case(op, name, activations, **parameters)

    for (name, scaling), dtype in product(SCALINGS.items(), FLOATS):
        for k in (384, 1032):
            yield case(f"{name}-{short_name(dtype)}-k{k}", k=k, dtype=dtype, sanitize=True, **scaling)
    for name, scaling in SCALINGS.items():
        yield case(f"{name}-many", batch=50, k=2056, **scaling)
        yield case(f"{name}-vector", batch=(), **scaling)
        yield case(f"{name}-3d-x", batch=(2, 3), k=8, **scaling)
        yield case(f"{name}-empty", batch=0, **scaling)
        yield case(f"{name}-2048x7168", batch=2048, k=7168, large=True, **scaling)
        if name != "given":
            yield case(f"{name}-power-of-two", power_of_two=True, **scaling)
    for group_size in (8, 24, 32, 40, 256, 1024, 1032):
        yield case(f"g{group_size}", k=2056, group_size=group_size)
    for k in (32768, 32776, 41000):
        yield case(f"k{k}", batch=1, k=k, sanitize=k == 41000)
    yield case("one-long-row", batch=1, k=41000, per_tensor=True)
    yield case("every-scale", batch=16, k=512, group_size=8, spread=120)
    yield case("typical", batch=6, k=384, scale=(1,))
    yield case("empty", batch=0, scale=())
    yield case("longest-row", batch=2, k=2**24, large=True)
    yield case("many-rows", batch=2**21 + 3, k=8, large=True)


CASES = [case for op in OPS for case in cases_of(op)]
