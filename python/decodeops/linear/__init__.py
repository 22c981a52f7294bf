"""Quantised linear layers, the calls that put them into a model, and a layer of routed experts."""

from decodeops.linear.experts import ExpertWeights, expert_layer
from decodeops.linear.loading import load_linears
from decodeops.linear.modules import Fp4Linear, Fp8Linear, Int4Linear, Mxfp4Linear, PackedLinear
from decodeops.linear.swap import quantize_linears

__all__ = [
    "ExpertWeights",
    "Fp4Linear",
    "Fp8Linear",
    "Int4Linear",
    "Mxfp4Linear",
    "PackedLinear",
    "expert_layer",
    "load_linears",
    "quantize_linears",
]
