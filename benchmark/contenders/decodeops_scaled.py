"""decodeops' product of 8-bit weights."""

from collections.abc import Iterator
from functools import partial

import decodeops
from benchmark.cases.gemv import LinearInputs
from benchmark.cases.scaled import Scaled
from benchmark.contenders import Call


def default(case: Scaled, inputs: LinearInputs) -> Iterator[Call]:
    weights, x, x_scales = inputs
    run = partial(decodeops.scaled_gemv, batch_invariant=case.batch_invariant)
    yield Call(run, (weights.weight, weights.scales, x, x_scales))
