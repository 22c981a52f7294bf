"""The product of activations with FP8 and INT8 weights."""

from typing import Any

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register
from decodeops.ops.gemv import fake_result
from decodeops.reference.gemv import result_dtype


def scaled_gemv(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    x_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`(x * x_scales) @ (weight * weight_scales).T + bias` for 8-bit weights, or for a batch of L matrices.

    It is tuned for few rows of x, and takes any number. `norm_weight`, `gated` and `residual` need a single
    matrix, and `norm_weight` a float x.

    Args:
        weight: float8_e4m3fn, float8_e5m2 or int8, [N, K] or [L, N, K]. K is a multiple of 16.
        weight_scales: fp32. One value, one for each row ([N] or [N, 1]), or one for each block of 128 x 128
            ([ceil(N / 128), ceil(K / 128)]). With L matrices, the 2-D shapes and [1, 1] have L in front.
        x: [..., K], in any of the weight's three dtypes or a float one. With L matrices it is [L, M, K].
        x_scales: fp32, for an 8-bit x. One value, one for each row ([...] or [..., 1]), one for each 128
            inputs ([..., ceil(K / 128)]), or with L matrices [L, 1, 1].
        bias: [N], or [L, N] with L matrices, of any float dtype.
        out_dtype: x's dtype by default, or bf16 for an 8-bit x.
        constant_weights: A promise that no kernel still running writes `weight`, which lets it be read
            before the previous kernel ends.
        batch_invariant: Gives a row of x the same bits whatever the other rows, and however many they are.
        norm_weight: [K], of any float dtype. x is first replaced by `rmsnorm(x, norm_weight, norm_eps)`.
        norm_eps: Finite and not negative.
        gated: The weight's rows alternate gate and up, and the result is silu(gate) * up, [..., N / 2].
        residual: Of the result's shape and dtype. It is added last, before the one rounding.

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
        constant_weights=constant_weights,
        batch_invariant=batch_invariant,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        gated=gated,
        residual=residual,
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
