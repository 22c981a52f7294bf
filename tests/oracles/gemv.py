"""Error bounds of the GEMV family. Products are exact, so whatever x's dtype, only fp32 sums add error.

With many rows, 4-bit weights may first be rounded to x's dtype. The bound then grows by just that rounding.
"""

import torch

from decodeops import reference
from oracles.expected import Expected, roundoff
from support.tensors import E4M3, F16, F32, bits

# Relative to the sum of the terms' magnitudes. One column of 16384 is 32 times as much.
FP32_ERROR = 32 * roundoff(F32)
MOST_EXACT_ROWS = 384


def _rounding_of_weights(x, matrix):
    if x.element_size() != 2 or x.shape[:-1].numel() <= MOST_EXACT_ROWS:
        return 0
    rounding = matrix.float().to(x.dtype).double() - matrix
    return x.double().abs() @ rounding.abs().T


def gemv(weight, x, bias=None, out_dtype=None, **speed_options):
    out = reference.gemv(weight, x.double(), bias)
    terms = reference.gemv(weight.abs(), x.double().abs(), _magnitude(bias))
    return (Expected("out", out, out_dtype or x.dtype, FP32_ERROR * terms),)


def gemv_int4(weight, scales, x, zeros=None, bias=None, group_size=None, x_perm=None, **options):
    out = reference.gemv_int4(weight, scales, x.double(), zeros, bias, group_size=group_size, x_perm=x_perm)
    inputs = x if x_perm is None else x[..., x_perm.clamp(0, x.shape[-1] - 1)]
    matrix = reference.dequantize_int4(weight, scales, zeros, group_size=group_size, out_dtype=torch.float64)
    terms = inputs.double().abs() @ matrix.abs().T
    if bias is not None:
        terms += bias.abs()
    rounding = 0 if options.get("batch_invariant") or x_perm is not None else _rounding_of_weights(x, matrix)
    return (Expected("out", out, x.dtype, FP32_ERROR * terms + rounding),)


def _magnitude(tensor):
    if tensor is None:
        return None
    if tensor.dtype == E4M3:
        return (bits(tensor) & 0x7F).view(E4M3)
    return bits(tensor) & 0x77 if tensor.element_size() == 1 else tensor.abs()


def fp4_gemv(out_dtype=None, constant_weights=False, batch_invariant=False, **tensors):
    out = reference.fp4_gemv(**tensors, out_dtype=torch.float64)
    magnitudes = {name: _magnitude(tensor) for name, tensor in tensors.items()}
    terms = reference.fp4_gemv(**magnitudes, out_dtype=torch.float64)
    dtype = out_dtype or (tensors["x"].dtype if tensors.get("x_scales") is None else F16)
    weights = (tensors["weight"], tensors["weight_scales"], tensors.get("alpha"))
    rounding = 0
    if not batch_invariant and weights[0].dim() == 2:
        rounding = _rounding_of_weights(
            tensors["x"], reference.dequantize_fp4(*weights, out_dtype=torch.float64)
        )
    return (Expected("out", out, dtype, FP32_ERROR * terms + rounding),)


ORACLES = {"gemv": gemv, "gemv_int4": gemv_int4, "fp4_gemv": fp4_gemv}
