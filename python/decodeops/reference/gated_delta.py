"""The gated delta rule, with the convolution before it and the gated norm after it."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TAPS = 4
UNIT_EPS = 1e-6


class Request(NamedTuple):
    tokens: slice
    slots: list[int | None]  # For the state after each token
    skipped: int | None  # One less than its accepted tokens. None if the request cannot run


def requests(
    tokens: int,
    pool_size: int,
    slots: Tensor | None,
    null_slot: int,
    q_indptr: Tensor | None,
    accepted: Tensor | None,
) -> Iterator[Request]:
    """Those that have tokens."""
    bounds = list(range(tokens + 1)) if q_indptr is None else q_indptr.tolist()
    for request, (first, end) in enumerate(pairwise(bounds)):
        if 0 <= first < end <= tokens:
            given = [request] if slots is None else slots[request].flatten().tolist()
            own = [slot if 0 <= slot < pool_size and slot != null_slot else None for slot in given]
            skipped = 0 if accepted is None else int(accepted[request]) - 1
            runs = 0 <= skipped < len(own) and None not in (own[0], own[skipped]) and end - first <= len(own)
            yield Request(slice(first, end), own, skipped if runs else None)


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From [channels, 3 + tokens] to [tokens, channels]."""
    sums = (inputs.unfold(1, TAPS, 1) * weight[:, None]).sum(dim=-1).T
    return sums if bias is None else sums + bias


def split_heads(qkv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [tokens, heads, size], with q and k repeated for the heads that share them."""
    heads, value_size, key_size = state.shape[1:]
    qk, v = qkv.tensor_split([qkv.size(1) - heads * value_size], dim=1)
    qk = qk.unflatten(1, (2, -1, key_size))
    q, k = qk.repeat_interleave(heads // qk.size(2), dim=2).unbind(1)
    return q, k, v.unflatten(1, (heads, value_size))


def inverse_length(x: Tensor) -> Tensor:
    return torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + UNIT_EPS)


def log_decays(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """[tokens, heads, key_size or 1], in a's dtype."""
    steps = (a + dt_bias).reshape(len(a), len(a_log), -1)
    return -a_log.to(a.dtype).exp()[:, None] * torch.logaddexp(steps, torch.zeros_like(steps))


def gated_delta_decode(
    out: Tensor,
    state: Tensor,
    conv_state: Tensor,
    qkv: Tensor,
    conv_weight: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    *,
    conv_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    z: Tensor | None = None,
    activation: str | None = None,
    slots: Tensor | None = None,
    null_slot: int = -1,
    q_indptr: Tensor | None = None,
    accepted: Tensor | None = None,
) -> None:
    """Takes each request's tokens in turn, in fp32, or in float64 if the state is."""
    wide = torch.promote_types(state.dtype, torch.float32)
    for tokens, own_slots, skipped in requests(len(qkv), len(state), slots, null_slot, q_indptr, accepted):
        if skipped is None:
            out[tokens] = math.nan
            continue
        history = conv_state[own_slots[0]]
        inputs = torch.cat([history[:, skipped : skipped + TAPS - 1], qkv[tokens].T], dim=1)
        history[:, : inputs.size(1) - 1] = inputs[:, 1:]
        q, k, v = split_heads(F.silu(convolve(inputs.to(wide), conv_weight, conv_bias)), state)
        q, k = q * inverse_length(q) * q.size(-1) ** -0.5, k * inverse_length(k)
        decays, betas = log_decays(a[tokens].to(wide), a_log, dt_bias).exp(), b[tokens].to(wide).sigmoid()

        stored, outputs = state[own_slots[skipped]], torch.empty_like(v)
        for t, slot in enumerate(own_slots[: len(v)]):
            decayed = stored * decays[t, :, None]
            delta = betas[t, :, None] * (v[t] - (decayed * k[t, :, None]).sum(dim=-1))
            updated = decayed + delta[..., None] * k[t, :, None]
            outputs[t] = (updated * q[t, :, None]).sum(dim=-1)
            stored = updated.to(state.dtype)
            if slot is not None:
                state[slot] = stored

        if norm_weight is not None:
            outputs *= torch.rsqrt(outputs.square().mean(dim=-1, keepdim=True) + norm_eps) * norm_weight
        if z is not None:
            outputs *= (torch.sigmoid if activation == "sigmoid" else F.silu)(z[tokens].to(wide))
        out[tokens] = outputs
