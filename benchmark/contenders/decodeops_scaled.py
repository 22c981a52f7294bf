"""decodeops' product of 8-bit weights."""

from collections.abc import Iterator
from functools import partial

import decodeops
from benchmark.cases.gemv import LinearInputs
from benchmark.cases.scaled import Scaled
from benchmark.contenders import FP8_X_TOLERANCE, Call
from benchmark.contenders._eight_bit import static_scale
from decodeops.reference.codes import Quantization

# How checkpoints with each kind of weight scale quantise x.
X_SCHEMES: dict[str, Quantization] = {"tensor": "tensor", "row": "row", "block": "group"}


def default(case: Scaled, inputs: LinearInputs) -> Iterator[Call]:
    weights, x, x_scales = inputs
    run = partial(decodeops.scaled_gemv, batch_invariant=case.batch_invariant)
    if not case.has_float_x:
        yield Call(run, (weights.weight, weights.scales, x, x_scales))
        return
    x_scales = static_scale(weights.scales).view(1) if case.scaling == "tensor" else None
    run = partial(run, x_scales=x_scales, quantize_x=X_SCHEMES[case.scaling])
    yield Call(run, (weights.weight, weights.scales, x), tolerance=FP8_X_TOLERANCE)
