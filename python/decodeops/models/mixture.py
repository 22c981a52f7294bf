"""The MLP of a block that is a mixture of experts."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from decodeops.linear.experts import ExpertStack, ExpertWeights, expert_layer, stack_experts
from decodeops.models.config import Mixture, UnsupportedModel
from decodeops.models.layout import ROUTER, expert_name
from decodeops.models.projections import Loader
from decodeops.ops.moe import moe_route


class MixtureMlp(nn.Module):
    """A router, and a gated MLP for each expert."""

    def __init__(self, mixture: Mixture, load: Loader) -> None:
        super().__init__()
        self.mixture, self.batch_invariant = mixture, load.batch_invariant
        # The router is tiny, and a tie or an error in its logits changes which experts run.
        self.router = dataclasses.replace(load, quantizer=None).linear(ROUTER, out_dtype=torch.float32)
        self.gate_up = ExpertStack(_stacked(load, mixture.experts, ["gate_proj", "up_proj"]))
        self.down = ExpertStack(_stacked(load, mixture.experts, ["down_proj"]))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weights, ids = moe_route(self.router(x), self.mixture.top_k, renormalize=self.mixture.renormalize)
        gate_up, down = self.gate_up.weights(), self.down.weights()
        return expert_layer(
            x, gate_up, down, weights, ids, residual=residual, batch_invariant=self.batch_invariant
        )


def _stacked(load: Loader, experts: int, projections: Sequence[str]) -> ExpertWeights:
    """Each expert's matrix has the rows of all its `projections`, with exactly the values that they had."""
    layers = [expert_name(expert, name) for expert in range(experts) for name in projections]
    matrices = {load.prefix + layer: load.weight(layer) for layer in layers}
    try:
        return stack_experts(matrices, experts)
    except ValueError as error:
        raise UnsupportedModel(str(error)) from None
