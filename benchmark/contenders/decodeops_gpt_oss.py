"""decodeops on gpt-oss's experts, which it takes as they are stored."""

from collections.abc import Iterator

from torch import Tensor

from benchmark.cases.experts import ExpertInputs
from benchmark.cases.gpt_oss import GATE_LIMIT, GptOssLayer
from benchmark.contenders import Call
from benchmark.contenders._experts import routed_call
from decodeops.linear import ExpertWeights, expert_layer


def default(case: GptOssLayer, inputs: ExpertInputs) -> Iterator[Call]:
    (x, gate_up, down), (bias1, bias2) = inputs[:3], case.biases(inputs.x.device)

    def layer(ids: Tensor, w1: Tensor, w1_scales: Tensor, w2: Tensor, w2_scales: Tensor) -> Tensor:
        experts = ExpertWeights(w1, w1_scales, bias=bias1), ExpertWeights(w2, w2_scales, bias=bias2)
        return expert_layer(
            x,
            *experts,
            inputs.routing_weights,
            ids,
            activation="swiglu_oai",
            gate_limit=GATE_LIMIT,
            gate_layout="interleaved",
        )

    yield routed_call(case, inputs, layer, gate_up.weight, gate_up.scales, down.weight, down.scales)
