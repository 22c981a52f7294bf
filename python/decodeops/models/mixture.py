"""The MLP of a block that is a mixture of experts."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from decodeops import formats
from decodeops.linear import ExpertWeights, expert_layer
from decodeops.models import fp8
from decodeops.models.config import Mixture, UnsupportedModel
from decodeops.models.layout import ROUTER, expert_name
from decodeops.models.projections import Loader
from decodeops.ops.moe import moe_route


class _Stack(nn.Module):
    """Holds `ExpertWeights` as buffers."""

    def __init__(self, stacked: ExpertWeights) -> None:
        super().__init__()
        self.group_size = stacked.group_size
        for name in ("weight", "weight_scales", "zeros", "alpha", "bias"):
            self.register_buffer(name, getattr(stacked, name))

    def weights(self) -> ExpertWeights:
        return ExpertWeights(*(getattr(self, name) for name in ExpertWeights._fields))


class MixtureMlp(nn.Module):
    """A router, and a gated MLP for each expert."""

    def __init__(self, mixture: Mixture, load: Loader) -> None:
        super().__init__()
        self.mixture, self.batch_invariant = mixture, load.batch_invariant
        # The router is tiny, and a tie or an error in its logits changes which experts run.
        self.router = dataclasses.replace(load, quantizer=None).linear(ROUTER, out_dtype=torch.float32)
        self.gate_up = _Stack(_stacked(load, mixture.experts, ["gate_proj", "up_proj"]))
        self.down = _Stack(_stacked(load, mixture.experts, ["down_proj"]))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weights, ids = moe_route(self.router(x), self.mixture.top_k, renormalize=self.mixture.renormalize)
        gate_up, down = self.gate_up.weights(), self.down.weights()
        return expert_layer(
            x, gate_up, down, weights, ids, residual=residual, batch_invariant=self.batch_invariant
        )


def _stacked(load: Loader, experts: int, projections: Sequence[str]) -> ExpertWeights:
    """Each expert's matrix has the rows of all its `projections`, with exactly the values that they had."""
    layers = [expert_name(expert, name) for expert in range(experts) for name in projections]
    parts = [load.weight(layer) for layer in layers]
    for layer, part in zip(layers, parts, strict=True):
        if _format_of(part) != _format_of(parts[0]):
            raise UnsupportedModel(
                f"{load.prefix}{layer} in {_format_of(part)} is not supported: "
                f"it must be in {_format_of(parts[0])}, as {layers[0]} is"
            )
        if isinstance(part, formats.Int4Weight) and part.x_perm is not None:
            raise UnsupportedModel(f"{load.prefix}{layer} is in activation order, which experts cannot be")
    if isinstance(parts[0], Tensor):
        return ExpertWeights(torch.cat(parts).unflatten(0, (experts, -1)))
    if not isinstance(parts[0], fp8.Fp8Weight):
        return ExpertWeights.from_packed(formats.fuse(parts), experts)
    try:
        each = [
            fp8.fuse(parts[first : first + len(projections)])
            for first in range(0, len(parts), len(projections))
        ]
    except ValueError:
        raise UnsupportedModel(
            f"{load.prefix}{layers[0]} is not supported: its rows must make whole blocks of FP8 scales"
        ) from None
    weight, scales = (torch.stack(tensors) for tensors in zip(*each, strict=True))
    return fp8_operands(fp8.Fp8Weight(weight, scales))


def fp8_operands(packed: fp8.Fp8Weight) -> ExpertWeights:
    return ExpertWeights(*packed) if packed.has_blocks else ExpertWeights(packed.weight, alpha=packed.scales)


def _format_of(weight: Tensor | formats.Int4Weight | formats.Nvfp4Weight | fp8.Fp8Weight) -> str:
    if isinstance(weight, fp8.Fp8Weight):
        return f"FP8 with scales for {'blocks' if weight.has_blocks else 'rows'}"
    if isinstance(weight, formats.Int4Weight):
        return f"INT4 with groups of {weight.group_size}"
    return "NVFP4" if isinstance(weight, formats.Nvfp4Weight) else "16 bits"
