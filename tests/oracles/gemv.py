"""Error bounds of the GEMV family. Products are exact, so whatever x's dtype, only fp32 sums add error.

With many rows, 4-bit weights and an INT8 x may first be rounded to 16 bits. The bound then grows by just that
rounding. Where our kernels may round INT4 weights, a result must be that of the exact or the rounded ones.
"""

from functools import partial

import torch

from decodeops import reference
from decodeops.reference.fusions import Fused
from decodeops.reference.gemv import result_dtype, scaled_x
from oracles.expected import Expected, one_of, roundoff
from oracles.fusions import activated, possible_inputs, take_fusions
from support.tensors import E4M3, F16, F32, F64, bits

# Relative to the sum of the terms' magnitudes. One column of 16384 is 32 times as much.
FP32_ERROR = 32 * roundoff(F32)
MOST_EXACT_ROWS, MOST_EXACT_INT4_ROWS = 384, 96


def rounding_of_operands(x, matrix, dtype):
    x_rounding, rounding = ((each.float().to(dtype).double() - each).abs() for each in (x, matrix))
    return x.abs() @ rounding.T + x_rounding @ (matrix.abs() + rounding).T


def _rounding_for_many_rows(x, matrix, dtype):
    if dtype.itemsize != 2 or x.shape[:-1].numel() <= MOST_EXACT_ROWS:
        return 0
    return rounding_of_operands(x.double(), matrix, dtype)


def possible_roundings(weight, x, rows, scales, out_dtype=None, batch_invariant=False, **others):
    """The dtypes that a kernel may give the weights."""
    yield F64
    is_usual = weight.dtype == torch.int32 and scales.dtype == x.dtype != F32 and out_dtype != F32
    if is_usual and rows > MOST_EXACT_INT4_ROWS and not batch_invariant:
        yield x.dtype


def gemv(weight, x, bias=None, out_dtype=None, **speed_options):
    out = reference.gemv(weight, x.double(), bias)
    terms = reference.gemv(weight.abs(), x.double().abs(), _magnitude(bias))
    return (Expected("out", out, out_dtype or x.dtype, FP32_ERROR * terms),)


def gemv_int4(weight, scales, x, zeros=None, bias=None, group_size=None, x_perm=None, **options):
    dtype, operand_dtype = result_dtype(x, options.get("out_dtype")), result_dtype(x, None)
    x = scaled_x(x, options.get("x_scales"), torch.float64)
    out = reference.gemv_int4(weight, scales, x, zeros, bias, group_size=group_size, x_perm=x_perm)
    inputs = x if x_perm is None else x[..., x_perm.clamp(0, x.shape[-1] - 1)]
    matrix = reference.dequantize_int4(weight, scales, zeros, group_size=group_size, out_dtype=torch.float64)
    if (weight_dtype := options.get("weight_dtype", F64)) != F64:
        out = out + inputs @ (matrix.to(weight_dtype).double() - matrix).T
    terms = inputs.abs() @ matrix.abs().T
    if bias is not None:
        terms += bias.abs()
    is_exact = (
        options.get("batch_invariant")
        or options.get("keeps_weights")
        or x_perm is not None
        or dtype != operand_dtype
    )
    rounding = 0 if is_exact else _rounding_for_many_rows(x, matrix, dtype)
    return (Expected("out", out, dtype, FP32_ERROR * terms + rounding),)


def _magnitude(tensor):
    if tensor is None:
        return None
    if tensor.dtype == E4M3:
        return (bits(tensor) & 0x7F).view(E4M3)
    return bits(tensor) & 0x77 if tensor.element_size() == 1 else tensor.abs()


def fp4_gemv(out_dtype=None, constant_weights=False, batch_invariant=False, keeps_weights=False, **tensors):
    out = reference.fp4_gemv(**tensors, out_dtype=torch.float64)
    magnitudes = {name: _magnitude(tensor) for name, tensor in tensors.items()}
    if tensors["weight_scales"].dtype != E4M3:  # MXFP4's have no sign
        magnitudes["weight_scales"] = tensors["weight_scales"]
    terms = reference.fp4_gemv(**magnitudes, out_dtype=torch.float64)
    dtype = out_dtype or (tensors["x"].dtype if tensors.get("x_scales") is None else F16)
    weights = (tensors["weight"], tensors["weight_scales"], tensors.get("alpha"))
    rounding = 0
    if not (batch_invariant or keeps_weights) and weights[0].dim() == 2:
        matrix = reference.dequantize_fp4(*weights, out_dtype=torch.float64)
        rounding = _rounding_for_many_rows(tensors["x"], matrix, tensors["x"].dtype)
    return (Expected("out", out, dtype, FP32_ERROR * terms + rounding),)


def _matrix(weight, scales=None, weight_scales=None, **args):
    """The w of x @ w.T, from any of the ops' arguments."""
    if scales is not None:
        options = {name: args.get(name) for name in ("zeros", "group_size", "x_perm")}
        return reference.dequantize_int4(weight, scales, **options, out_dtype=torch.float64)
    if weight_scales is not None:
        return reference.dequantize_fp4(weight, weight_scales, args.get("alpha"), out_dtype=torch.float64)
    return weight.double()


def with_fusions(product, matrix_of, x_gate=None, quantize_x=None, **args):
    """Carries the product's bound through the fusions, none of which adds a rounding to the result."""
    fused = Fused(**take_fusions(args))
    if fused.gated or fused.activation or x_gate or fused.residual is not None:
        args["keeps_weights"] = True  # cuBLAS has none of these, so the weights stay exact for many rows

    def expected(changes, doubt):
        (plain,) = product(**args | changes)
        slack = plain.slack if doubt is None else plain.slack + doubt @ matrix_of(**args).abs().mT
        out, slack = activated(fused, plain.value, slack)
        return Expected("out", out if fused.residual is None else out + fused.residual, plain.dtype, slack)

    inputs = possible_inputs(fused, x_gate=x_gate, quantize_x=quantize_x, **args)
    rows = args["x"].shape[:-1].numel()
    roundings = (
        [{"weight_dtype": each} for each in possible_roundings(rows=rows, **args)]
        if "scales" in args
        else [{}]
    )
    return (one_of([expected(changes | each, doubt) for changes, doubt in inputs for each in roundings]),)


ORACLES = {each.__name__: partial(with_fusions, each, _matrix) for each in (gemv, gemv_int4, fp4_gemv)}
