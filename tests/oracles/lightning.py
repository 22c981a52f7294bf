"""The step on the magnitudes of its inputs gives the sums of the magnitudes of its terms."""

import torch

from decodeops import reference
from oracles.expected import Expected, roundoff
from support.tensors import F32

# The exponential's two ulps, two products and a sum
STATE_ERROR = 6 * roundoff(F32)
# That, and a sum over the keys that is at most 8 + 2 + 16 deep
OUT_ERROR = STATE_ERROR + 26 * roundoff(F32)


def lightning_attention_decode(out, state, q, k, v, slopes, slots=None, past_state=None):
    def step(change):
        results = torch.empty_like(out, dtype=torch.float64), state.double()
        past = change(state if past_state is None else past_state).double()
        inputs = change(q), change(k), change(v)
        reference.lightning_attention_decode(*results, *inputs, slopes, slots=slots, past_state=past)
        return results

    (new_out, new_state), (out_terms, state_terms) = step(lambda x: x), step(torch.abs)
    return (
        Expected("out", new_out, out.dtype, OUT_ERROR * out_terms),
        Expected("state", new_state, F32, STATE_ERROR * state_terms.abs()),
    )


ORACLES = {"lightning_attention_decode": lightning_attention_decode}
