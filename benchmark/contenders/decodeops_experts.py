"""decodeops' expert layer and grouped product."""

from collections.abc import Iterator

from torch import Tensor

import decodeops
from benchmark.cases.experts import GroupedInputs, LayerInputs, Routed
from benchmark.contenders import Call
from decodeops.linear import ExpertWeights, expert_layer


def _layer(case: Routed, inputs: LayerInputs) -> Call:
    def run(x: Tensor, gate_up: Tensor, gate_up_scales: Tensor, down: Tensor, down_scales: Tensor) -> Tensor:
        experts = ExpertWeights(gate_up, gate_up_scales), ExpertWeights(down, down_scales)
        return expert_layer(x, *experts, inputs.weights, inputs.ids)

    return Call(run, (inputs.x, *inputs.gate_up, *inputs.down), bytes_read=case.bytes_moved)


def _product(case: Routed, inputs: GroupedInputs) -> Call:
    def run(weight: Tensor, scales: Tensor) -> Tensor:
        return decodeops.moe_gemv(weight, inputs.x, inputs.ids, scales, x_scales=inputs.x_scales)

    return Call(run, inputs.gate_up, bytes_read=case.bytes_moved)


def plain(case: Routed, inputs: LayerInputs | GroupedInputs) -> Iterator[Call]:
    yield _layer(case, inputs) if isinstance(inputs, LayerInputs) else _product(case, inputs)
