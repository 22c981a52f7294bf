"""decodeops' products of 4-bit and 16-bit weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import decodeops
from benchmark.cases.gemv import Int4, Linear, LinearInputs, Nvfp4
from benchmark.contenders import Call


def default(case: Linear, inputs: LinearInputs) -> Iterator[Call]:
    weights, x, x_scales = inputs
    options: dict[str, Any] = {"batch_invariant": case.batch_invariant}
    match case:
        case Int4():
            run = partial(decodeops.gemv_int4, x_perm=weights.x_perm, x_scales=x_scales, **options)
            yield Call(run, (weights.weight, weights.scales, x, weights.zeros))
        case Nvfp4():
            run = partial(decodeops.fp4_gemv, alpha=weights.alpha, **options)
            yield Call(run, (weights.weight, weights.scales, x))
        case _:
            yield Call(partial(decodeops.gemv, **options), (weights.weight, x))
