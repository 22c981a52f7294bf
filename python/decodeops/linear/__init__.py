"""4-bit replacements for `nn.Linear`, the calls that put them into a model, and a layer of routed experts."""

from decodeops.linear.experts import ExpertWeights, expert_layer
from decodeops.linear.loading import load_linears
from decodeops.linear.modules import Fp4Linear, Int4Linear, PackedLinear
from decodeops.linear.swap import quantize_linears

__all__ = [
    "ExpertWeights",
    "Fp4Linear",
    "Int4Linear",
    "PackedLinear",
    "expert_layer",
    "load_linears",
    "quantize_linears",
]
