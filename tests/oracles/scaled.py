"""The error bound of `scaled_gemv`. Only fp32 sums add error, until many rows go to torch."""

from functools import partial

import torch

from decodeops import reference
from decodeops.reference.gemv import result_dtype, scaled_x
from decodeops.reference.scaled import scaled_weight
from oracles.expected import Expected
from oracles.gemv import FP32_ERROR, rounding_of_operands, with_fusions
from support.tensors import BF16, E4M3, E5M2

F64 = torch.float64
MOST_OWN_ROWS = 64
MOST_EXACT_ROWS = 256
FP8_CORE_ERROR = 2.0**-11  # Hopper's FP8 tensor cores cut off each term of a sum 13 bits below the largest


def _matrix(weight, weight_scales, **args):
    return scaled_weight(weight, weight_scales, F64)


def _is_by_row(weight, weight_scales, x, x_scales):
    has_blocks = weight_scales.dim() == 2 and weight_scales.shape not in ((1, 1), (len(weight), 1))
    return not has_blocks and (x_scales.dim() < x.dim() or x_scales.shape[-1] == 1)


def _is_before_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0)


def scaled_gemv(weight, weight_scales, x, x_scales=None, bias=None, out_dtype=None, **options):
    out = reference.scaled_gemv(weight, weight_scales, x, x_scales, bias, out_dtype=F64)
    inputs, matrix, dtype = (
        scaled_x(x, x_scales, F64),
        _matrix(weight, weight_scales),
        result_dtype(x, out_dtype),
    )
    terms = inputs.abs() @ matrix.abs().mT
    slack = FP32_ERROR * (terms if bias is None else terms + torch.atleast_2d(bias.abs())[:, None].squeeze(0))

    rows = 0 if options.get("batch_invariant") or weight.dim() == 3 else x.shape[:-1].numel()
    stays_in_bytes = x.dtype == weight.dtype != E5M2 and _is_by_row(weight, weight_scales, x, x_scales)
    stays_in_bytes &= rows > MOST_OWN_ROWS and len(weight) % 16 == 0
    stays_in_bytes &= x.shape[-1] <= 8192 or x.shape[-1] % 128 == 0
    if stays_in_bytes and x.dtype == E4M3:
        slack += FP8_CORE_ERROR * terms
        stays_in_bytes = not _is_before_hopper()
    if rows > MOST_EXACT_ROWS and dtype == BF16 and not stays_in_bytes:
        slack += rounding_of_operands(inputs, matrix, BF16)
    return (Expected("out", out, dtype, slack.reshape(out.shape)),)


ORACLES = {"scaled_gemv": partial(with_fusions, scaled_gemv, _matrix)}
