"""Each activation is gate * cdf(gate), for a cdf that is known to a few fp32 roundoffs of 1."""

from functools import partial

from decodeops import reference
from oracles.expected import Expected, roundoff
from support.tensors import F32

CDF_ERROR = 8 * roundoff(F32)


def _gate(function, x, **options):
    gate, up = x.double().chunk(2, dim=-1)
    return (Expected("out", function(x.double(), **options), x.dtype, CDF_ERROR * (gate * up).abs()),)


ORACLES = {
    "silu_and_mul": partial(_gate, reference.silu_and_mul),
    "gelu_and_mul": partial(_gate, reference.gelu_and_mul),
}
