"""Linear attention with a decaying state."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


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
    """For each request and head, in fp32: `state = exp(-slope) * state + outer(k, v)`, `out = q @ state`.

    Args:
        out: [B, H, Dv] in q's dtype.
        state: fp32 [B, H, Dk, Dv], or with `slots` a pool [slots, H, Dk, Dv].
        q: Float [B, H, Dk]. Dk and Dv are multiples of 8, up to 512.
        k: [B, H, Dk] in q's dtype.
        v: [B, H, Dv] in q's dtype.
        slopes: Float [H].
        slots: [B], distinct. A request whose slot is outside the pool changes no state, and its `out` is NaN.
        past_state: Shaped as `state`. The old values are read from here, and stay as they are.
    """
    torch.ops.decodeops.lightning_attention_decode.default(
        out, state, q, k, v, slopes, slots=slots, past_state=past_state
    )


register("lightning_attention_decode", returns_nothing, reference.lightning_attention_decode)
