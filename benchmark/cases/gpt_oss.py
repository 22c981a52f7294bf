"""A layer of gpt-oss's experts as its checkpoints have them: MXFP4, with biases and a clamped gate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmark.case import Suite, count, normal
from benchmark.cases.experts import TOKENS, ExpertInputs, ExpertLayer, Model

GATE_LIMIT, GATE_SLOPE = 7.0, 1.702
MODELS = {"gpt-oss-20b": Model(32, 4, 2880, 2880), "gpt-oss-120b": Model(128, 4, 2880, 2880)}


@dataclass(frozen=True, kw_only=True)
class GptOssLayer(ExpertLayer):
    kind: str = "mxfp4"

    def biases(self, device: torch.device) -> tuple[Tensor, Tensor]:
        generator, (experts, _, hidden, intermediate) = torch.Generator(device).manual_seed(2), self.model
        gate_up = normal(generator, experts, 2 * intermediate, dtype=torch.bfloat16)
        return gate_up, normal(generator, experts, hidden, dtype=torch.bfloat16)

    def experts_output(self, inputs: ExpertInputs, experts: slice) -> Tensor:
        gate_up_bias, down_bias = (bias[experts, None] for bias in self.biases(inputs.x.device))
        both = inputs.x.float() @ self._values(inputs.gate_up, experts).mT + gate_up_bias
        gate, up = both[..., ::2].clamp(max=GATE_LIMIT), both[..., 1::2].clamp(-GATE_LIMIT, GATE_LIMIT)
        return (up + 1) * gate * (GATE_SLOPE * gate).sigmoid() @ self._values(
            inputs.down, experts
        ).mT + down_bias


SUITES = [
    Suite(
        "experts-mxfp4",
        "Expert layer, gpt-oss in MXFP4",
        [
            GptOssLayer(
                name=f"{name}, {count(tokens, 'token')}",
                column=count(tokens, "token"),
                model=model,
                tokens=tokens,
            )
            for name, model in MODELS.items()
            for tokens in TOKENS
        ],
        ("decodeops", "marlin"),
    )
]
