"""Linear attention with a decaying state."""

import math

import torch
from torch import Tensor


def lightning_attention_decode(
    out: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    *,
    slots: Tensor | None = None,
    past_state: Tensor | None = None,
) -> None:
    """Decays each request's state, adds `outer(k, v)`, and multiplies `q` by it, all in the state's dtype."""
    slots = torch.arange(len(q), device=q.device) if slots is None else slots.long()
    exists = (slots >= 0) & (slots < len(state))
    q, k, v = (tensor[exists].to(state.dtype) for tensor in (q, k, v))
    past = (state if past_state is None else past_state)[slots[exists]]

    decay = torch.exp(-slopes.to(state.dtype))
    updated = decay[:, None, None] * past + k[..., :, None] * v[..., None, :]
    state[slots[exists]] = updated
    out[exists] = (q[..., None] * updated).sum(dim=-2).to(out.dtype)
    out[~exists] = math.nan
