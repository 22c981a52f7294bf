"""Products of activations with 16-bit and 4-bit weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register
from decodeops.reference.activation import Activation
from decodeops.reference.fusions import GateLayout
from decodeops.reference.gemv import result_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Fusions(TypedDict, total=False):
    """The keywords that all products share. All are off by default.

    The order is: norm, product and scales, bias, `gate_limit`, activation, residual, and one rounding.

    Attributes:
        norm_weight: [K], of any float dtype. x is first replaced by `rmsnorm(x, norm_weight, norm_eps)`.
        norm_eps: Finite and not negative. It is 1e-6 by default.
        gated: Half of the weight's rows are gates and half ups. The result is activation(gate) * up,
            [..., N / 2].
        residual: Of the result's shape and dtype.
        activation: With `gated` it is "silu" by default. Without, it goes on each output. "relu2" is the
            square of ReLU, and "swiglu_oai", which needs `gated`, is gate * sigmoid(1.702 * gate) * (up + 1).
        gate_limit: With `gated`, the most that a gate, or the magnitude of an up, can be.
        gate_layout: With `gated`, the order of the weight's rows and of their scales and bias: "interleaved"
            (gate, up, gate, up) or "stacked" (all gates first). Only `moe_gemv` stacks by default.
    """

    norm_weight: Tensor | None
    norm_eps: float
    gated: bool
    residual: Tensor | None
    activation: Activation | None
    gate_limit: float | None
    gate_layout: GateLayout | None


def gemv(
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    **fusions: Unpack[Fusions],
) -> Tensor:
    """`x @ weight.T + bias` for 16-bit weights. It is tuned for few rows of x, and takes any number.

    Args:
        weight: fp16 or bf16 [N, K]. K is a multiple of 8.
        x: [..., K], in the weight's dtype.
        bias: [N], of any float dtype.
        out_dtype: x's dtype by default. An output head can ask for fp32 logits.
        constant_weights: A promise that no kernel still running writes `weight`, which lets it be read
            before the previous kernel ends.
        batch_invariant: Gives a row of x the same bits whatever the other rows, and however many they are.
        fusions: See `Fusions`.

    Returns:
        [..., N].
    """
    return torch.ops.decodeops.gemv.default(
        weight,
        x,
        bias,
        out_dtype=out_dtype,
        constant_weights=constant_weights,
        batch_invariant=batch_invariant,
        **fusions,
    )


def fake_result(
    weight: Tensor, x: Tensor, dtype: torch.dtype | None, gated: bool = False, **options: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[-2] // (2 if gated else 1)), dtype=dtype)


def _gemv_fake(
    weight: Tensor, x: Tensor, *args: object, out_dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    return fake_result(weight, x, out_dtype, **options)


register("gemv", _gemv_fake, reference.gemv)


def gemv_int4(
    weight: Tensor,
    scales: Tensor,
    x: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
    x_perm: Tensor | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    **fusions: Unpack[Fusions],
) -> Tensor:
    """`x @ w.T + bias`, where w = (code - zero) * scale. It is tuned for few rows of x, and takes any number.

    Args:
        weight: int32 [N, K/8]: signed 4-bit codes, lowest nibble first. K is a multiple of 32.
        scales: [N, groups], of any float dtype.
        x: Float or int8 [..., K].
        zeros: int8, shaped as `scales`.
        bias: [N], of any float dtype.
        group_size: The inputs that share a scale, a multiple of 32. It is K / groups by default; when it is
            given, the last group may be short.
        x_perm: [K]. The product is taken with `x[..., x_perm]`, as activation-order checkpoints need.
        x_scales: fp32, for an int8 x: one value, or one for each row ([...] or [..., 1]).
        out_dtype: x's dtype by default, or bf16 for an int8 x.
        constant_weights: A promise that no kernel still running writes `weight`, `scales` or `zeros`, which
            lets them be read before the previous kernel ends.
        batch_invariant: Gives a row of x the same bits whatever the other rows, and however many they are.
        fusions: See `Fusions`.

    Returns:
        [..., N].
    """
    return torch.ops.decodeops.gemv_int4.default(
        weight,
        scales,
        x,
        zeros,
        bias,
        group_size=group_size,
        x_perm=x_perm,
        x_scales=x_scales,
        out_dtype=out_dtype,
        constant_weights=constant_weights,
        batch_invariant=batch_invariant,
        **fusions,
    )


def _gemv_int4_fake(
    weight: Tensor,
    scales: Tensor,
    x: Tensor,
    *args: object,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    return fake_result(weight, x, result_dtype(x, out_dtype), **options)


register("gemv_int4", _gemv_int4_fake, reference.gemv_int4)


def fp4_gemv(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    x_scales: Tensor | None = None,
    alpha: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    **fusions: Unpack[Fusions],
) -> Tensor:
    """`alpha * (x @ w.T) + bias` for NVFP4 or MXFP4 weights, or for a batch of L weight matrices.

    `norm_weight`, `gated` and `residual` need a single matrix and a float x.

    Args:
        weight: uint8 or float4_e2m1fn_x2, [N, K/2] or [L, N, K/2]. K is a multiple of 32.
        weight_scales: Not swizzled. For NVFP4, float8_e4m3fn [..., N, K/16]. For MXFP4, uint8 or
            float8_e8m0fnu [..., N, K/32].
        x: Float [..., K], or packed FP4 [..., K/2]. With a batch of weights its outer sizes are [L, M].
        x_scales: float8_e4m3fn [..., K/16], for an FP4 x.
        alpha: fp32, broadcast to [L, N]: the global scale.
        bias: [N], or [L, N] with a batch of weights, of any float dtype.
        out_dtype: x's dtype by default, or fp16 for an FP4 x.
        constant_weights: A promise that no kernel still running writes `weight` or `weight_scales`, which
            lets them be read before the previous kernel ends.
        batch_invariant: Gives a row of x the same bits whatever the other rows, and however many they are.
        fusions: See `Fusions`.

    Returns:
        [..., N].
    """
    return torch.ops.decodeops.fp4_gemv.default(
        weight,
        weight_scales,
        x,
        x_scales,
        alpha,
        bias,
        out_dtype,
        constant_weights=constant_weights,
        batch_invariant=batch_invariant,
        **fusions,
    )


def _fp4_gemv_fake(
    weight: Tensor,
    weight_scales: Tensor,
    x: Tensor,
    x_scales: Tensor | None = None,
    alpha: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    dtype = out_dtype or (x.dtype if x_scales is None else torch.float16)
    return fake_result(weight, x, dtype, **options)


register("fp4_gemv", _fp4_gemv_fake, reference.fp4_gemv)
