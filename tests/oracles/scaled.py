"""The error bound of `scaled_gemv`. Only fp32 sums add error, but for the FP8 tensor cores and cuBLAS."""

from functools import partial

import torch

from decodeops import reference
from decodeops.reference.gemv import result_dtype, scaled_x
from decodeops.reference.scaled import scaled_weight
from oracles.expected import Expected
from oracles.gemv import FP32_ERROR, MOST_EXACT_ROWS, rounding_of_operands, with_fusions
from support.tensors import BF16, E4M3, E5M2, F32, F64

# The few-rows kernel widens FP8 values, and takes no more than this.
MOST_WIDENED_ROWS, MOST_WIDENED_INPUTS = 8, 2**15
# Hopper's FP8 tensor cores cut off each term 13 bits below the largest term or running sum. The 128 errors
# between two promotions have the terms' signs, so they add up as a random walk.
FP8_CORE_ERROR = 2.0**-13 * 128**0.5


def _matrix(weight, weight_scales, **args):
    return scaled_weight(weight, weight_scales, F64)


def has_wgmma():
    """The emulator's GPU is a Hopper too."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0)


def scaled_gemv(weight, weight_scales, x, x_scales=None, bias=None, out_dtype=None, **options):
    out = reference.scaled_gemv(weight, weight_scales, x, x_scales, bias, out_dtype=F64)
    inputs, matrix, dtype = (
        scaled_x(x, x_scales, F64),
        _matrix(weight, weight_scales),
        result_dtype(x, out_dtype),
    )
    terms = inputs.abs() @ matrix.abs().mT
    slack = FP32_ERROR * (terms if bias is None else terms + torch.atleast_2d(bias.abs())[:, None].squeeze(0))

    rows, is_invariant = x.shape[weight.dim() - 2 : -1].numel(), options.get("batch_invariant")
    stays_in_bytes = x.dtype == weight.dtype != E5M2 and (x.dtype != E4M3 or has_wgmma())
    has_few_rows = rows <= MOST_WIDENED_ROWS and rows * x.shape[-1] <= MOST_WIDENED_INPUTS
    is_widened = has_few_rows and not (is_invariant or options.get("was_quantized"))
    if stays_in_bytes and x.dtype == E4M3 and not is_widened:
        slack += FP8_CORE_ERROR * terms
    keeps_weights = stays_in_bytes or is_invariant or options.get("keeps_weights") or weight.dim() == 3
    if rows > MOST_EXACT_ROWS and dtype == BF16 and weight_scales.dtype == F32 and not keeps_weights:
        slack += rounding_of_operands(inputs, matrix, BF16)
    return (Expected("out", out, dtype, slack.reshape(out.shape)),)


ORACLES = {"scaled_gemv": partial(with_fusions, scaled_gemv, _matrix)}
