"""The product with FP8 and INT8 weights."""

from typing import Any

import torch
from torch import Tensor

from decodeops.reference.activation import Activation, gate_halves
from decodeops.reference.codes import SCALE_BLOCK, Quantization
from decodeops.reference.fusions import Fused
from decodeops.reference.gemv import product, result_dtype, scaled_x


def scaled_weight(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that an 8-bit weight stands for."""
    rows, inputs = weight.shape[-2:]
    scales = scales.float()
    if scales.dim() == 1:
        scales = scales[:, None]
    if scales.dim() > 1 and scales.shape[-2] not in (1, rows):
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=-2)[..., :rows, :]
    if scales.dim() > 1 and scales.shape[-1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=-1)[..., :inputs]
    return (weight.to(dtype) * scales).contiguous()


def scaled_gemv(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    x_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    quantize_x: Quantization | None = None,
    x_gate: Activation | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    **fusions: Any,
) -> Tensor:
    """(x * x_scales) @ (weight * weight_scales).T + bias. It is `out_dtype` that asks for float64.

    `quantize_x` is a permission, of which no use is made here.
    """
    fused = Fused(**fusions)
    x = fused.normalized(x) if x_gate is None else gate_halves(x, x_gate)
    out_dtype = result_dtype(x, out_dtype)
    dtype = torch.promote_types(out_dtype, torch.float32)
    out = product(scaled_x(x, x_scales, dtype), scaled_weight(weight, weight_scales, dtype), batch_invariant)
    if bias is not None:
        out = out + (bias[:, None] if bias.dim() == 2 else bias)
    return fused.finished(out, out_dtype)
