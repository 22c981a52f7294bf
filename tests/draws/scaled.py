"""Random calls of the product with 8-bit weights."""

from cases import scaled
from draws.gemv import sizes_and_options
from support.tensors import BF16

SCALINGS = ("tensor", "one", "row", "flat")


def scaled_gemv(draw):
    parameters = sizes_and_options(draw, 16) | draw.some(out_dtype=draw.float_dtype())
    dtype = draw.choice(scaled.BYTES)
    x_dtype = draw.choice((dtype, dtype, draw.choice(scaled.BYTES), draw.float_dtype()))
    scaling = [draw.choice((blocks, draw.choice(SCALINGS))) for blocks in ("block", "group")]
    parameters |= {"dtype": dtype, "x_dtype": x_dtype, "scaling": scaling}
    kind = draw.choice(("plain", "plain", "fused", "stack", "many rows"))
    if kind == "fused":
        return scaled.fused(draw.tensors, **parameters | {"n": parameters["n"] + parameters["n"] % 2})
    if kind == "stack":
        parameters["matrices"] = draw.size(3)
    if kind == "many rows":
        sizes = {"n": draw.size(32 * draw.wide, 16), "k": draw.size(400, 16), "batch": draw.randint(60, 300)}
        parameters |= sizes | {"batch_invariant": False, "out_dtype": BF16} | draw.some(bias=BF16)
    return scaled.scaled(draw.tensors, **parameters)


DRAWS = {"scaled_gemv": scaled_gemv}
