"""Every code, every tie, and values that no format holds, in the ops that quantise and dequantise."""

import math

import pytest
import torch

from cases import gemv, quantize
from decodeops import reference
from decodeops.formats import unpack_fp4
from oracles import assert_right
from support.marks import each_float
from support.tensors import E4M3, F32, Random, assert_same_bits, bits

EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EVERY_PAIR = torch.cartesian_prod(torch.arange(16), torch.arange(16)).flip(1).flatten()  # Low nibble first


def test_every_int4_code_at_every_zero_point(backend):
    weight, zeros = EVERY_BYTE.view(torch.int32).expand(256, -1), EVERY_BYTE.view(torch.int8)[:, None]
    codes = torch.where(EVERY_PAIR < 8, EVERY_PAIR, EVERY_PAIR - 16)
    assert_same_bits(
        backend.dequantize_int4(weight, torch.full((256, 1), -3.0), zeros), (codes - zeros) * -3.0
    )


@each_float
def test_every_fp4_code_under_every_scale(backend, dtype):
    scales = EVERY_BYTE.view(E4M3)[:, None]
    out = backend.dequantize_fp4(EVERY_BYTE.expand(256, -1), scales.expand(-1, 32), out_dtype=dtype)
    assert_same_bits(out.float(), E2M1[EVERY_PAIR] * scales.float())


@pytest.mark.parametrize("perm", [None, torch.int64])
def test_int4_gives_the_matrix_that_the_gemv_multiplies_by(backend, perm):
    args = quantize.int4(Random(), k=96, group=64, zeros=8, perm=perm)
    assert torch.equal(
        backend.dequantize_int4(**args, out_dtype=F32), backend.gemv_int4(**args, x=torch.eye(96)).T
    )


def test_fp4_gives_the_matrix_that_the_gemv_multiplies_by(backend):
    args = quantize.fp4(Random(), k=96, alpha=(40,), out_dtype=F32)
    assert torch.equal(backend.dequantize_fp4(**args), backend.fp4_gemv(**args, x=torch.eye(96)).T)


@pytest.mark.parametrize("value", [-1, 512, 2**32 + 1, "repeated"])
def test_a_column_that_is_not_named_once_is_nan(backend, value):
    args = quantize.int4(Random(), k=512, perm=torch.int64)
    spoiled = args["x_perm"][[77, 400] if value == "repeated" else [77]].tolist()
    args["x_perm"][77] = spoiled[1] if value == "repeated" else value
    (out,) = assert_right(backend, "dequantize_int4", args)
    assert out[:, spoiled].isnan().all()
    assert out.isnan().sum() == len(out) * len(spoiled)


@pytest.mark.parametrize("side", [-1, 0, 1], ids=["below", "on", "above"])
@pytest.mark.parametrize("sign", [1, -1])
def test_every_tie_under_every_scale(backend, side, sign):
    """`side` moves each tie by one fp32 ulp, which a multiplication by the reciprocal would get wrong."""
    scales = EVERY_BYTE[1:0x7F].view(E4M3).float()[:, None]
    ties = (E2M1[:7] + E2M1[1:8]) / 2 * scales
    x = torch.zeros(len(scales), 32)
    x[:, :7], x[:, 15:16] = (bits(ties) + side).view(F32), 6 * scales
    codes, block_scales = backend.quantize_fp4(sign * x)

    nearest = {-1: E2M1[:7], 0: torch.tensor([0.0, 1, 1, 2, 2, 4, 4]), 1: E2M1[1:8]}[side]
    assert_same_bits(unpack_fp4(codes)[:, :7], sign * nearest.expand(len(scales), -1))
    assert torch.equal(block_scales.float(), scales * torch.tensor([1, 0]))


@each_float
def test_every_16_bit_value_as_the_largest_of_its_block(backend, dtype):
    patterns = torch.arange(0, 2**16, 1 if backend.name == "cuda" else 7).to(torch.int16)
    largest = patterns.view(torch.bfloat16 if dtype == F32 else dtype).float()[:, None]
    x = (largest * torch.linspace(-1, 1, 32)).to(dtype)
    assert_right(backend, "quantize_fp4", {"x": x})


@each_float
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [32, 47])
def test_a_non_finite_value_spoils_its_block_alone(backend, dtype, value, column):
    x = Random().normal((3, 64), dtype)
    expected = codes, scales = reference.quantize_fp4(x)
    codes[1, 16:24], scales[1, 2], x[1, column] = 0, math.nan, value
    assert_same_bits(backend.quantize_fp4(x), expected)


def test_blocks_beyond_the_scales_range_saturate_or_vanish(backend):
    x = torch.tensor([1e30, -1e-30]).repeat_interleave(16)
    codes, scales = backend.quantize_fp4(x)
    assert scales.float().tolist() == [448, 0]
    assert codes.tolist() == [0x77] * 8 + [0] * 8


def test_quantised_activations_feed_the_gemv(backend):
    args = gemv.fp4(Random(), batch=3, dtype=F32, alpha=(1,))
    x, alpha = args.pop("x"), args.pop("alpha")
    global_scale = 6 * 448 / x.abs().amax()
    codes, scales = backend.quantize_fp4(x, global_scale)
    out = backend.fp4_gemv(**args, x=codes, x_scales=scales, alpha=alpha / global_scale, out_dtype=F32)
    unquantised = backend.fp4_gemv(**args, x=x, alpha=alpha)
    assert (out - unquantised).norm() < 0.15 * unquantised.norm()  # Rounding to FP4 costs about a tenth
