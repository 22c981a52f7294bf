"""4-bit replacements for `nn.Linear`, and the calls that put them into a model."""

from decodeops.linear.modules import Fp4Linear, Int4Linear, PackedLinear
from decodeops.linear.swap import load_linears, quantize_linears

__all__ = ["Fp4Linear", "Int4Linear", "PackedLinear", "load_linears", "quantize_linears"]
