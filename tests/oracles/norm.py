"""A norm sums positive terms and then multiplies, so its error is relative to the result."""

from decodeops import reference
from oracles.expected import Expected, roundoff
from support.tensors import F32

# Half the depth of the sum of squares, the reciprocal root, and the products
RELATIVE_ERROR = 16 * roundoff(F32)


def rmsnorm(x, **args):
    out = reference.rmsnorm(x.double(), **args)
    return (Expected("out", out, x.dtype, RELATIVE_ERROR * out.abs()),)


def fused_add_rmsnorm(x, residual, **args):
    total = x + residual
    return *rmsnorm(total, **args), Expected("residual", total, total.dtype)


ORACLES = {"rmsnorm": rmsnorm, "fused_add_rmsnorm": fused_add_rmsnorm}
