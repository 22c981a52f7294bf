"""Cases of the activation family. A block covers up to 256 octets, or 256 elements of a ragged row."""

from itertools import product

import torch

from cases.case import Case
from cases.gemv import outer_shape
from support.tensors import BF16, F16, F32, FLOATS, short_name

FUNCTIONS = {
    "silu": ("silu_and_mul", {}),
    "erf": ("gelu_and_mul", {}),
    "tanh": ("gelu_and_mul", {"tanh": True}),
}


def gates(random, batch=3, columns=264, dtype=BF16, **options):
    return {"x": random.normal((*outer_shape(batch), 2 * columns), dtype), **options}


def every_gate(random, dtype, codes_of, **options):
    """Every value of a 16-bit format, NaN and the infinities among them, times something below 1."""
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(codes_of).to(dtype)
    return {"x": torch.cat([gate, random.uniform(gate.shape, -1, 1, dtype)]), **options}


def activation_cases(function, op, options):
    def case(name, make=gates, **parameters):
        return Case(op, f"{function}-{name}", make, **options, **parameters)

    for dtype, columns in product(FLOATS, (264, 300)):
        yield case(f"{short_name(dtype)}-h{columns}", dtype=dtype, columns=columns, sanitize=True)
    for columns in (1, 8, 2048, 2056, 4864):
        yield case(f"h{columns}", columns=columns)
    for dtype, codes_of in [(F16, F16), (BF16, BF16), (F32, F16)]:
        yield case(f"every-gate-{short_name(dtype)}", every_gate, dtype=dtype, codes_of=codes_of)
    yield case("3d-x", batch=(2, 3))
    yield case("512x14336", batch=512, columns=14336, large=True)
    yield case("70000x8", batch=70000, columns=8, large=True)


CASES = [
    *(
        case
        for function, (op, options) in FUNCTIONS.items()
        for case in activation_cases(function, op, options)
    ),
    *(Case(op, "typical", gates, batch=4) for op in ("silu_and_mul", "gelu_and_mul")),
    *(Case(op, "empty", gates, batch=0) for op in ("silu_and_mul", "gelu_and_mul")),
]
