"""Ids and masks are exact. Rounding could change about one draw in a million."""

import torch

from decodeops import reference
from oracles.expected import Expected, roundoff
from support.tensors import F32

MASS_ERROR = 2**-37  # Of each token in the sum, beside the likeliest


def argmax(logits):
    return (Expected("ids", reference.argmax(logits.double()), torch.int32),)


def sample(**args):
    return (Expected("ids", reference.sample(**args), torch.int32),)


def renorm_probs(probs, **filters):
    out = reference.renorm_probs(probs.double(), **filters)
    sum_error = MASS_ERROR * (out > 0).sum(dim=1, keepdim=True) * out.amax(dim=1, keepdim=True)
    return (Expected("out", out, probs.dtype, (3 * roundoff(F32) + sum_error) * out),)


def apply_token_bitmask(logits, **args):
    masked = logits.clone()
    reference.apply_token_bitmask(masked, **args)
    return (Expected("logits", masked, logits.dtype),)


ORACLES = {oracle.__name__: oracle for oracle in (argmax, sample, renorm_probs, apply_token_bitmask)}
