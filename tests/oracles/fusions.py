"""What a product's x may have become, and how a bound on its sums passes through its activation."""

from dataclasses import fields

import torch

from decodeops import reference
from decodeops.reference.activation import ACTIVATIONS, gate_halves
from decodeops.reference.codes import SCALE_BLOCK
from decodeops.reference.fusions import Fused
from decodeops.reference.gemv import scaled_x
from oracles import norm
from oracles.activation import CDF_ERROR
from support.tensors import E4M3, F32

FUSIONS = [field.name for field in fields(Fused)]
STEEPEST = {"silu": 1.1, "swiglu_oai": 1.1, "gelu": 1.13, "gelu_tanh": 1.13}
QUANTIZERS = {E4M3: reference.quantize_fp8, torch.int8: reference.quantize_int8}
SCHEMES = {
    "row": {},
    "group": {"group_size": SCALE_BLOCK},
    "group_e8m0": {"group_size": SCALE_BLOCK, "power_of_two": True},
}


def take_fusions(args):
    return {name: args.pop(name) for name in FUSIONS if name in args}


def _own_error(gate, activation):
    return CDF_ERROR * (gate.relu().square() if activation == "relu2" else gate.abs())


def _factor(up, activation):
    return (up + (activation == "swiglu_oai")).abs()


def _prepared(x, fused, x_gate):
    """The least, the likeliest and the greatest x after its norm or gate. They differ close to a tie."""
    if x_gate is not None:
        gate, up = x.double().chunk(2, dim=-1)
        exact, error = gate_halves(x.double(), x_gate), _own_error(gate, x_gate) * _factor(up, x_gate)
    elif fused.norm_weight is not None:
        exact = fused.normalized(x.double())
        error = norm.RELATIVE_ERROR * exact.abs()
    else:
        return x, x, x
    return tuple(each.to(x.dtype) for each in (exact - error, exact, exact + error))


def _doubt_of_codes(low, high, quantize, options):
    """A scale grows with the magnitudes, and a code is monotonic in its value and its scale.

    So the corners bound every value that codes can stand for. They meet unless a tie moves a code or a scale.
    """
    least = torch.maximum(low, -high).clamp(min=0)
    ones = torch.ones_like(low, dtype=torch.int8)
    scales = [
        scaled_x(ones, quantize(magnitudes, **options)[1], F32)
        for magnitudes in (least, torch.maximum(low.abs(), high.abs()))
    ]
    unit = scales[0].new_ones(1)
    codes = [
        quantize(x.float() * scale.reciprocal(), unit)[0].double() for x in (low, high) for scale in scales
    ]
    corners = torch.stack([code * scale for code in codes for scale in scales])
    return corners.amax(dim=0) - corners.amin(dim=0)


def possible_inputs(fused, weight, x, x_scales=None, x_gate=None, quantize_x=None, out_dtype=None, **others):
    """For each form that a kernel may give x: the plain product's arguments, and each input's doubt."""
    low, x, high = _prepared(x, fused, x_gate)
    is_sure = low is high
    yield {"x": x}, None if is_sure else high.double() - low.double()
    if quantize_x is not None:
        quantize = QUANTIZERS[weight.dtype]
        options = {"scale": x_scales.float()} if quantize_x == "tensor" else SCHEMES[quantize_x]
        codes, scales = quantize(x, **options)
        changes = {"x": codes, "x_scales": scales, "out_dtype": out_dtype or x.dtype, "was_quantized": True}
        yield changes, None if is_sure else _doubt_of_codes(low, high, quantize, options)


def _slack_of_activation(gate, slack, activation):
    steepest = 2 * (gate + slack).relu() if activation == "relu2" else STEEPEST[activation]
    return steepest * slack + _own_error(gate, activation)


def activated(fused, sums, slack):
    """The values and their slack. A clamp moves no two values apart."""
    if fused.gated:
        activation = fused.activation or "silu"
        gate, up = fused.clamped(*fused.gates_and_ups(sums))
        gate_slack, up_slack = fused.gates_and_ups(slack)
        slack = _slack_of_activation(gate, gate_slack, activation) * (_factor(up, activation) + up_slack)
        slack += ACTIVATIONS[activation](gate).abs() * up_slack
    elif fused.activation is not None:
        slack = _slack_of_activation(sums, slack, fused.activation)
    return fused.activated(sums), slack
