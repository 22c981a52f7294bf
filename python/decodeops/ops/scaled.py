"""The product of activations with FP8 and INT8 weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register
from decodeops.ops.gemv import Fusions, fake_result
from decodeops.reference.activation import Activation
from decodeops.reference.codes import Quantization
from decodeops.reference.gemv import result_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
    **fusions: Unpack[Fusions],
) -> Tensor:
    """`(x * x_scales) @ (weight * weight_scales).T + bias` for 8-bit weights, or for a batch of L matrices.

    It is tuned for few rows of x, and takes any number. `norm_weight`, `gated` and `residual` need a single
    matrix, and `norm_weight` a float x.

    Args:
        weight: float8_e4m3fn, float8_e5m2 or int8, [N, K] or [L, N, K]. K is a multiple of 16.
        weight_scales: fp32, bf16 or float8_e8m0fnu. One value, one for each row ([N] or [N, 1]), or one for
            each block of 128 x 128 ([ceil(N / 128), ceil(K / 128)]). With L matrices, the 2-D shapes and
            [1, 1] have L in front.
        x: [..., K], in any of the weight's three dtypes or a float one. With L matrices it is [L, M, K].
        x_scales: For an 8-bit x, in any dtype of `weight_scales`. One value, one for each row ([...] or
            [..., 1]), one for each 128 inputs ([..., ceil(K / 128)]), or with L matrices [L, 1, 1].
        bias: [N], or [L, N] with L matrices, of any float dtype.
        out_dtype: x's dtype by default, or bf16 for an 8-bit x.
        quantize_x: Permits a float x to be rounded to the weight's dtype, e4m3 or int8, beyond a few rows.
            It names what shares a scale: a "row", a "group" of 128 inputs, such a group under a power of two
            ("group_e8m0"), or the "tensor", whose one scale is given as `x_scales`.
        x_gate: A float x is [..., 2K], and is first replaced by activation(first half) * second half, rounded
            to its dtype. It takes the names of `activation`, and excludes `norm_weight`.
        constant_weights: A promise that no kernel still running writes `weight`, which lets it be read
            before the previous kernel ends.
        batch_invariant: Gives a row of x the same bits whatever the other rows, and however many they are.
        fusions: See `Fusions`.

    Returns:
        [..., N].
    """
    return torch.ops.decodeops.scaled_gemv.default(
        weight,
        weight_scales,
        x,
        x_scales,
        bias,
        out_dtype=out_dtype,
        quantize_x=quantize_x,
        x_gate=x_gate,
        constant_weights=constant_weights,
        batch_invariant=batch_invariant,
        **fusions,
    )


def _scaled_gemv_fake(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    *args: object,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    return fake_result(weight, x, result_dtype(x, out_dtype), **options)


register("scaled_gemv", _scaled_gemv_fake, reference.scaled_gemv)
