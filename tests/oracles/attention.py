"""Error bounds of the attention family."""

import math
from functools import partial

import torch

from decodeops import reference
from decodeops.reference.attention import result_dtype
from oracles.expected import Expected, roundoff
from oracles.scaled import FP8_CORE_ERROR
from support.tensors import E4M3, F16, F32

FP32_ERROR = 8 * roundoff(F32)  # Of a sum or an exponential, relative to the size of its terms
FP16_UNDERFLOW = 2**-24


def _magnitude(tensor):
    return None if tensor is None else tensor.float().abs()


def finite(values):
    return values.nan_to_num(nan=0, posinf=0, neginf=0)


def decode(attend, k_name, v_name, q, logit_slack=0, **args):
    """The output is a sum of terms p * v. Each p is rounded for the MMA, and inherits its logit's error."""
    product_error = FP8_CORE_ERROR if q.dtype == E4M3 else 0
    dtype, cache_dtype, q = result_dtype(q), args[k_name].dtype, q.double()
    out, lse = attend(q, **args)
    log_of_base = math.log(2) if args.get("lse_base2") else 1

    args |= {v_name: _magnitude(args[v_name]), "v_scale": _magnitude(args.get("v_scale")), "lse_base2": False}
    terms, _ = attend(q, **args)

    # The largest sum of a logit's terms is at most the LSE with all their signs made positive.
    soft_cap, sm_scale = args.pop("soft_cap", None) or 0, args.get("sm_scale")
    args |= {"alibi_slopes": None, "sinks": None, "sm_scale": sm_scale and abs(sm_scale)}
    positive = {name: _magnitude(args.get(name)) for name in (k_name, "k_scale", "q_scale")}
    _, products = attend(q.abs(), **args | positive)
    logit_error = FP32_ERROR * (1 + finite(products) + finite(lse * log_of_base).abs() + soft_cap)
    logit_error += product_error * finite(products) + logit_slack

    weight_dtype = F16 if cache_dtype.itemsize == 1 else dtype
    slack = 2 * (roundoff(weight_dtype) + logit_error[..., None]) * terms
    if weight_dtype == F16:
        # Weights far below the largest are subnormal in fp16. Their absolute errors add up as a random walk.
        mean_v, log_keys = attend(torch.zeros_like(q), **args)
        slack += FP16_UNDERFLOW * (log_keys / 2).exp()[..., None] * mean_v
    return Expected("out", out, dtype, slack), Expected("lse", lse, F32, logit_error / log_of_base)


def merge_states(v, s, lse_base2=False):
    out, lse = reference.merge_states(v.double(), s, lse_base2=lse_base2)
    terms, _ = reference.merge_states(v.double().abs(), s, lse_base2=lse_base2)
    largest_s = torch.nn.functional.pad(finite(s).abs(), (0, 0, 1, 0)).amax(dim=1)  # Padded for P = 0
    error = FP32_ERROR * (1 + largest_s.double())
    return Expected("out", out, v.dtype, error[..., None] * terms), Expected("lse", lse, F32, error)


def merge_state(v_a, s_a, v_b, s_b, lse_base2=False, lse_head_major=False):
    s = torch.stack([s_a, s_b], dim=1)
    out, lse = merge_states(
        torch.stack([v_a, v_b], dim=1), s.transpose(0, 2) if lse_head_major else s, lse_base2
    )
    return out, Expected("lse", lse.value.T, F32, lse.slack.T) if lse_head_major else lse


def append_kv(k_cache, v_cache, **args):
    caches = {"k_cache": k_cache.clone(), "v_cache": v_cache.clone()}
    reference.append_kv(**caches, **args)
    return tuple(Expected(name, cache, cache.dtype) for name, cache in caches.items())


ORACLES = {
    "flash_decode": partial(decode, reference.flash_decode, "k", "v"),
    "gqa_paged_decode": partial(decode, reference.gqa_paged_decode, "k_cache", "v_cache"),
    "merge_state": merge_state,
    "merge_states": merge_states,
    "append_kv": append_kv,
}
