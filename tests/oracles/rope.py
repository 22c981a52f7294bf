"""A rotated element is a sum of two products. Whatever is not rotated or normalised is exact."""

import torch

from decodeops import reference
from oracles import norm
from oracles.expected import Expected, roundoff
from support.tensors import F32


def _turned(heads, cos_sin, positions, interleaved=False, weight=None, norm_eps=1e-6):
    """The float64 result, and its slack."""
    x = heads.double() if weight is None else reference.rmsnorm(heads.double(), weight, norm_eps)
    value = x.clone()
    reference.rope(value, None, cos_sin, positions, interleaved=interleaved)

    # Turning magnitudes by an angle and by its negative adds the two terms in one and subtracts in the other.
    cos, sin = cos_sin.abs().chunk(2, dim=1)
    terms = [x.abs(), x.abs()]
    for magnitudes, sign in zip(terms, (1, -1), strict=True):
        reference.rope(magnitudes, None, torch.cat([cos, sign * sin], 1), positions, interleaved=interleaved)
    return value, (2 * roundoff(F32) + norm.RELATIVE_ERROR * (weight is not None)) * torch.maximum(*terms)


def _within(name, value, slack, dtype, exact):
    """Takes away even the ulp that rounding is allowed, where the result must be `exact`."""
    return Expected(name, value, dtype, slack.where(~exact, -torch.inf))


def _in_place(name, heads, cos_sin, weight=None, **args):
    value, slack = _turned(heads, cos_sin, weight=weight, **args)
    untouched = torch.arange(heads.shape[2], device=heads.device) >= cos_sin.shape[1]
    return _within(name, value, slack, heads.dtype, untouched & (weight is None))


def rope(q, k, **args):
    return tuple(
        _in_place(name, heads, **args) for name, heads in {"q": q, "k": k}.items() if heads is not None
    )


def rope_append_kv(
    q, k_cache, v_cache, k, v, slots, q_norm=None, k_norm=None, k_scale=None, v_scale=None, **rotation
):
    values = v_cache.clone()
    reference.append_kv(k_cache.clone(), values, k, v, slots, v_scale=v_scale)

    capacity, page_size = k_cache.shape[0] * k_cache.shape[1], k_cache.shape[1]
    exists = (slots >= 0) & (slots < capacity)
    places = slots[exists] // page_size, slots[exists] % page_size
    scale = 1 if k_scale is None else k_scale.double().reshape(-1, 1)
    new_keys, new_slack = (part[exists] / scale for part in _turned(k, weight=k_norm, **rotation))
    if k_cache.element_size() == 1:
        largest = torch.finfo(k_cache.dtype).max
        new_keys = new_keys.clamp(-largest, largest)
    keys = k_cache.double()
    slack, untouched = torch.zeros_like(keys), torch.ones_like(keys, dtype=torch.bool)
    keys[places], slack[places], untouched[places] = new_keys, new_slack.abs(), False
    return (
        _in_place("q", q, weight=q_norm, **rotation),
        _within("k_cache", keys, slack, k_cache.dtype, untouched),
        Expected("v_cache", values, values.dtype),
    )


ORACLES = {"rope": rope, "rope_append_kv": rope_append_kv}
