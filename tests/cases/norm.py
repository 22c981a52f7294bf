"""Cases of the norm family. A warp holds 512 columns and a block 16,384; longer rows have several tiles."""

from itertools import product

from cases.case import Case
from cases.gemv import outer_shape
from support.tensors import BF16, F16, F32, FLOATS, short_name


def plain(random, batch=3, columns=520, dtype=BF16, weight_dtype=None, size=1.0, **options):
    x = (random.normal((*outer_shape(batch), columns)) * size).to(dtype)
    return {"x": x, "weight": random.normal((columns,), weight_dtype or dtype), **options}


def fused(random, **parameters):
    return plain(random, **parameters) | {"residual": plain(random, **parameters)["x"]}


MAKERS = {"rmsnorm": plain, "fused_add_rmsnorm": fused}


def norm_cases(op, make):
    def case(name, **parameters):
        return Case(op, name, make, **parameters)

    for dtype, weight_dtype in product(FLOATS, FLOATS):
        name = f"{short_name(dtype)}-{short_name(weight_dtype)}-weight"
        yield case(name, dtype=dtype, weight_dtype=weight_dtype, sanitize=True)
    for columns in (1, 8, 256, 264, 512, 896, 1023, 4096, 16383, 16384):
        yield case(f"h{columns}", batch=2, columns=columns)
    for dtype, columns in ((BF16, 16392), (F16, 16385), (F32, 33000), (F32, 33001)):
        yield case(f"{short_name(dtype)}-h{columns}", batch=2, columns=columns, dtype=dtype, sanitize=True)
    for columns in (4097, 16400):
        yield case(f"600x{columns}", batch=600, columns=columns, large=True)
    for dtype, columns in product(FLOATS, (111, 576)):
        shape = {"dtype": dtype, "columns": columns, "weight_dtype": BF16}
        yield case(f"{short_name(dtype)}-h{columns}-add-one", add_one=True, sanitize=columns == 111, **shape)
    yield case("squares-beyond-f16", dtype=F16, size=500)
    yield case("eps-matters", dtype=F32, size=1e-3, eps=1e-5)
    yield case("no-eps", dtype=F32, size=1e-10, eps=0.0)
    yield case("zeros", size=0)
    yield case("vector", batch=())
    yield case("3d-x", batch=(2, 3))
    yield case("typical", batch=4, weight_dtype=F32)
    yield case("empty", batch=0)
    yield case("2048x4096", batch=2048, columns=4096, large=True)
    yield case("70000x128", batch=70000, columns=128, large=True)


CASES = [case for op, make in MAKERS.items() for case in norm_cases(op, make)]
