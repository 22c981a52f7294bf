"""Linear attention, whose past is a state of fixed size."""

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
    """A step of the gated delta rule, with the convolution before it and the gated norm after it.

    Args:
        out: [T, H, Dv] in qkv's dtype.
        state: [slots, H, Dv, Dk] in fp32 or qkv's dtype. Dv and Dk are multiples of 8, up to 128.
        conv_state: [slots, C, at least 2 + S] in qkv's dtype, with any strides. Oldest inputs come first.
        qkv: Float [T, C]: Hk heads of q, Hk of k and H of v, where Hk divides H.
        conv_weight: Float [C, 4].
        a: [T, H] in qkv's dtype, or [T, H, Dk] for a decay of each column.
        b: [T, H] in qkv's dtype.
        a_log: Float [H].
        dt_bias: Float, shaped as a token of `a`.
        conv_bias: Float [C].
        norm_weight: Float [Dv]. With it, each head's output passes an RMSNorm.
        norm_eps: That norm's epsilon.
        z: Shaped and typed as `out`. The output is multiplied by its activation.
        activation: "silu", which None also means, or "sigmoid".
        slots: [B], or [B, S] with a slot for the state after each of up to 16 tokens. By default request b
            has slot b. A request without a slot changes no state, and its `out` is NaN.
        null_slot: A slot that stands for none, as those outside the pool do.
        q_indptr: [B + 1]: where each request's tokens start. By default it has one.
        accepted: [B]: how many of its tokens in the previous call a request keeps, from 1 to S.
    """
    torch.ops.decodeops.gated_delta_decode.default(
        out,
        state,
        conv_state,
        qkv,
        conv_weight,
        a,
        b,
        a_log,
        dt_bias,
        conv_bias=conv_bias,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        z=z,
        activation=activation,
        slots=slots,
        null_slot=null_slot,
        q_indptr=q_indptr,
        accepted=accepted,
    )


register("lightning_attention_decode", returns_nothing, reference.lightning_attention_decode)
register("gated_delta_decode", returns_nothing, reference.gated_delta_decode)
