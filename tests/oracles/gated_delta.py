"""First-order error bounds, carried through the step beside its values.

A step never lengthens the error that a row of the state already has, so those lengths add up over tokens.
"""

import torch
import torch.nn.functional as F

from decodeops import reference
from decodeops.reference.gated_delta import TAPS, convolve, inverse_length, log_decays, requests, split_heads
from oracles.expected import Expected, roundoff, ulp
from support.tensors import F32

U = roundoff(F32)
SUM = 12 * U  # Eight terms in a lane, and four rounds across lanes
ROOT = SUM / 2 + 10 * U  # Of a reciprocal root of such a sum, and the products around it


def logistic_error(x):
    """Relative. An exponential's argument is rounded, and then it and a quotient have two ulps each."""
    return (10 + 2 * x.abs()) * U


def length(x):
    return x.norm(dim=-1, keepdim=True)


def as_unit(x, error):
    factor = inverse_length(x)
    return x * factor, factor * (error + (x * factor).abs() * length(error)) + ROOT * (x * factor).abs()


def convolved(inputs, state, weight, bias):
    """The unit q and k, and v, each with its error."""
    sums = convolve(inputs, weight, bias)
    terms = convolve(inputs.abs(), weight.abs(), None if bias is None else bias.abs())
    errors = 1.1 * 5 * U * terms + F.silu(sums).abs() * logistic_error(sums)  # SiLU's slope is below 1.1
    q, k, v = zip(split_heads(F.silu(sums), state), split_heads(errors, state), strict=True)
    return [part * state.size(-1) ** -0.5 for part in as_unit(*q)], as_unit(*k), v


def decays_of(a, a_log, dt_bias):
    """With their relative errors."""
    logs = log_decays(a, a_log, dt_bias)
    arguments = (a + dt_bias).abs().reshape(logs.shape) + a_log.abs()[:, None]
    return logs.exp(), (4 + logs.abs() * (16 + 3 * arguments)) * U


def steps(past, dtype, q, k, v, decays, betas):
    """For each token, the state's error, and the output with its error."""
    carried = 0
    for t in range(len(betas[0])):
        (q_t, q_error), (k_t, k_error), (decay, decay_error) = (
            [x[t, :, None] for x in pair] for pair in (q, k, decays)
        )
        (v_t, v_error), (beta, beta_error) = (
            [x[t, ..., None] for x in v],
            [x[t, :, None, None] for x in betas],
        )
        decayed = past * decay
        error = decayed.abs() * (decay_error + U)
        delta = beta * (v_t - (decayed * k_t).sum(-1, keepdim=True))
        recall_error = ((error + SUM * decayed.abs()) * k_t.abs() + decayed.abs() * k_error).sum(
            -1, keepdim=True
        )
        delta_error = beta * (v_error + recall_error) + delta.abs() * (beta_error + 2 * U)
        past = decayed + delta * k_t
        error = error + delta_error * k_t.abs() + delta.abs() * k_error + U * past.abs()
        terms = (error + SUM * past.abs()) * q_t.abs() + past.abs() * q_error
        yield error + carried, (past * q_t).sum(-1), terms.sum(-1) + (carried * length(q_t))[..., 0]
        carried = carried + length(error + ulp(past, dtype) / 2)


def after_norm(output, error, weight, eps):
    factor = torch.rsqrt(output.square().mean(-1, keepdim=True) + eps)
    relative = factor * error.square().mean(-1, keepdim=True).sqrt() + ROOT
    return output * factor * weight, (error + output.abs() * relative) * factor * weight.abs()


def gated_delta_decode(out, state, conv_state, qkv, conv_weight, a, b, a_log, dt_bias, **options):
    new_out, new_state, new_conv_state = out.double(), state.double(), conv_state.clone()
    reference.gated_delta_decode(
        new_out, new_state, new_conv_state, qkv, conv_weight, a, b, a_log, dt_bias, **options
    )

    out_slack, state_slack = torch.zeros_like(new_out), torch.zeros_like(new_state)
    tables = (
        options.get("slots"),
        options.get("null_slot", -1),
        options.get("q_indptr"),
        options.get("accepted"),
    )
    for tokens, slots, skipped in requests(len(qkv), len(state), *tables):
        if skipped is None:
            continue
        inputs = torch.cat([conv_state[slots[0], :, skipped : skipped + TAPS - 1], qkv[tokens].T], dim=1)
        vectors = convolved(inputs.double(), state, conv_weight, options.get("conv_bias"))
        decays = decays_of(a[tokens].double(), a_log, dt_bias)
        betas = b[tokens].double().sigmoid(), logistic_error(b[tokens].double())
        each = steps(state[slots[skipped]].double(), state.dtype, *vectors, decays, betas)
        for token, (slot, (state_error, output, error)) in enumerate(
            zip(slots, each, strict=False), tokens.start
        ):
            if slot is not None:
                state_slack[slot] = state_error
            if options.get("norm_weight") is not None:
                output, error = after_norm(
                    output, error, options["norm_weight"], options.get("norm_eps", 1e-6)
                )
            if options.get("z") is not None:
                z = options["z"][token].double()
                gate = z.sigmoid() * (1 if options.get("activation") == "sigmoid" else z.abs())
                error = gate * (error + output.abs() * (logistic_error(z) + 3 * U))
            out_slack[token] = error
    return (
        Expected("out", new_out, out.dtype, out_slack),
        Expected("state", new_state, state.dtype, state_slack),
        Expected("conv_state", new_conv_state, conv_state.dtype),
    )


ORACLES = {"gated_delta_decode": gated_delta_decode}
