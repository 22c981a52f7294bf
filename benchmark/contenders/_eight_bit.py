"""What the adapters for 8-bit products share."""

from collections.abc import Callable

from torch import Tensor

from benchmark.cases.gemv import LinearInputs
from benchmark.cases.scaled import STATIC_X_SCALE, Scaled
from benchmark.contenders import FP8_X_TOLERANCE, Call

Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


def static_scale(like: Tensor) -> Tensor:
    return like.new_full((1, 1), STATIC_X_SCALE)


def scaled_call(
    case: Scaled,
    inputs: LinearInputs,
    multiply: Callable[..., Tensor],
    quantize: Quantizer,
    setting: str = "",
) -> Call:
    """A call of `multiply(weight, weight_scales, x, x_scales)`. Quantising a float x is timed too."""
    weights, x, x_scales = inputs
    if not case.has_float_x:
        return Call(multiply, (weights.weight, weights.scales, x, x_scales), setting)

    def run(weight: Tensor, weight_scales: Tensor, x: Tensor) -> Tensor:
        return multiply(weight, weight_scales, *quantize(x))

    return Call(run, (weights.weight, weights.scales, x), setting, FP8_X_TOLERANCE)
