"""decodeops' expert layer and grouped product."""

from collections.abc import Iterator

from torch import Tensor

import decodeops
from benchmark.cases.experts import ExpertInputs, ExpertLayer, GroupedProduct
from benchmark.contenders import FP8_MATH_TOLERANCE, TOLERANCE, Call
from benchmark.contenders._experts import routed_call
from decodeops.linear import ExpertWeights, expert_layer


def default(case: ExpertLayer, inputs: ExpertInputs) -> Iterator[Call]:
    x, gate_up, down = inputs[:3]

    def product(ids: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return decodeops.moe_gemv(weight, x, ids, scales, x_scales=inputs.x_scales)

    def layer(ids: Tensor, w1: Tensor, w1_scales: Tensor, w2: Tensor, w2_scales: Tensor) -> Tensor:
        experts = (
            ExpertWeights(w1, w1_scales, alpha=gate_up.alpha),
            ExpertWeights(w2, w2_scales, alpha=down.alpha),
        )
        return expert_layer(
            x, *experts, inputs.routing_weights, ids, quantize_x="group" if case.is_eight_bit else None
        )

    if isinstance(case, GroupedProduct):
        yield routed_call(case, inputs, product, gate_up.weight, gate_up.scales)
    else:
        stacks = gate_up.weight, gate_up.scales, down.weight, down.scales
        tolerance = FP8_MATH_TOLERANCE if case.is_eight_bit else TOLERANCE
        yield routed_call(case, inputs, layer, *stacks, tolerance=tolerance)
