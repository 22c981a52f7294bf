"""Random calls of the product with 8-bit weights."""

from cases import scaled
from draws.gemv import activation, keep_in_range, sizes_and_options
from support.tensors import BF16, E5M2, F32, FLOATS

SCALINGS = ("tensor", "one", "row", "flat")


def scale_dtype(draw):
    return draw.choice((F32, draw.choice(scaled.SCALE_DTYPES)))


def stackable(n):
    """The nearest N at which gates may be stacked under block scales."""
    return n if n <= 128 else n - n % 16


def prologue(draw, dtype):
    """For a float x. Half of the calls that may quantise it have enough rows to."""
    options = {"x_gate": draw.choice(scaled.X_GATES)} if draw.random() < 0.3 else {}
    if dtype != E5M2 and draw.random() < 0.7:
        options |= {"quantize_x": draw.choice(scaled.QUANTIZATIONS)} | draw.some(batch=draw.randint(60, 200))
    return options


def scaled_gemv(draw):
    parameters = sizes_and_options(draw, 16) | draw.some(out_dtype=draw.float_dtype())
    dtype = draw.choice(scaled.BYTES)
    x_dtype = draw.choice((dtype, dtype, draw.choice(scaled.BYTES), draw.float_dtype(), draw.float_dtype()))
    scaling = [draw.choice((blocks, draw.choice(SCALINGS))) for blocks in ("block", "group")]
    parameters |= {"dtype": dtype, "x_dtype": x_dtype, "scaling": scaling}
    parameters["scale_dtypes"] = scale_dtype(draw), scale_dtype(draw)
    if x_dtype in FLOATS:
        parameters |= prologue(draw, dtype)
    kind = draw.choice(("plain", "fused", "fused", "stack", "many rows"))
    gated = kind == "fused" and draw.random() < 0.7
    parameters |= activation(draw, gated)
    keep_in_range(parameters, gated, x_dtype)
    if kind == "fused":
        parameters["n"] += parameters["n"] % 2 * gated
        if scaling[0] == "block" and parameters.get("gate_layout") == "stacked":
            parameters["n"] = stackable(parameters["n"])
        return scaled.fused(draw.tensors, gated=gated, **parameters)
    if kind == "stack":
        parameters["matrices"] = draw.size(3)
    if kind == "many rows":
        sizes = {"n": draw.size(32 * draw.wide, 16), "k": draw.size(400, 16), "batch": draw.randint(60, 300)}
        parameters |= sizes | {"batch_invariant": False, "out_dtype": BF16} | draw.some(bias=BF16)
    return scaled.scaled(draw.tensors, **parameters)


DRAWS = {"scaled_gemv": scaled_gemv}
