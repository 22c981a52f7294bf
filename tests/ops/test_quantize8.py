"""The 8-bit quantisers on ties, zeros, values that are not finite, awkward layouts and wrong arguments."""

import math

import pytest
import torch

from cases.quantize8 import OPS, SCALINGS, activations
from oracles import assert_right
from support.refusals import assert_refused
from support.tensors import BF16, E4M3, F16, F32, Random, assert_same_bits, embedded, short_name

LIMITS = {"quantize_fp8": 448, "quantize_int8": 127}
FOUND = ["rows", "groups", "tensor"]
pytestmark = pytest.mark.parametrize("op", OPS)


def scaled(scaling, **parameters):
    return activations(Random(), k=256, **SCALINGS[scaling], **parameters)


def by_value(scales, codes):
    return scales.reshape(-1, 1).expand(-1, codes.numel() // scales.numel()).reshape(codes.shape)


@pytest.mark.parametrize("scaling", FOUND)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_values_come_back_within_half_a_step_of_the_tightest_scale(backend, op, scaling, power_of_two):
    args = scaled(scaling, dtype=F32, power_of_two=power_of_two)
    codes, scales = getattr(backend, op)(**args)
    exact = args["x"].double() / by_value(scales, codes)
    steps = exact.abs().clamp(min=2**-6).log2().floor().exp2() / 8 if codes.dtype == E4M3 else 1
    assert ((codes.double() - exact).abs() <= steps / 2 + 2**-22 * exact.abs()).all()
    used = exact.view(scales.numel(), -1).abs().amax(dim=1) / LIMITS[op]
    assert ((used > (0.5 if power_of_two else 1 - 2**-23)) & (used < 1 + 2**-23)).all()
    assert not power_of_two or scales.frexp().mantissa.eq(0.5).all()


def test_a_scale_that_is_a_power_of_two_stays(backend, op):
    largest = torch.tensor([4.0 * LIMITS[op]])
    x = torch.stack([largest, largest * (1 + 2**-22)]).repeat(1, 8)
    assert getattr(backend, op)(x, power_of_two=True)[1].tolist() == [[4], [8]]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short_name)
def test_every_16_bit_value_under_a_given_scale(backend, op, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    codes, _ = assert_right(backend, op, {"x": x, "scale": torch.tensor(0.5)})
    assert codes.float()[x.isinf()].tolist() == [-LIMITS[op], LIMITS[op]]
    of_nan = codes.float()[x.isnan()]
    assert (of_nan.isnan() if op == "quantize_fp8" else of_nan == 0).all()


@pytest.mark.parametrize("scale", [0, 1e-45, -1, math.inf, math.nan])
def test_a_senseless_given_scale_is_still_followed(backend, op, scale):
    x = torch.tensor([0, 1, -1, 1e-40, 1e38, 1000, math.inf, math.nan])
    for copies in (1, 16):
        assert_right(backend, op, {"x": x.repeat(copies), "scale": torch.tensor(scale, dtype=F32)})


def test_ties_go_to_the_even_code(backend, op):
    ties, even = {
        "quantize_fp8": ([17, 19, -21, 2**-10], [16, 20, -20, 0]),
        "quantize_int8": ([0.5, 1.5, -2.5, 126.5], [0, 2, -2, 126]),
    }[op]
    codes, _ = getattr(backend, op)(torch.tensor([*ties, *[LIMITS[op]] * 4]))
    assert codes.float()[:4].tolist() == even


@pytest.mark.parametrize("scaling", FOUND)
@pytest.mark.parametrize("value", [0, 1e-45, 3.4e38])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_zeros_and_extremes_get_a_finite_scale(backend, op, scaling, value, power_of_two):
    args = scaled(scaling, power_of_two=power_of_two) | {"x": torch.full((2, 256), value, dtype=F32)}
    codes, scales = assert_right(backend, op, args)
    assert (scales.isfinite() & (scales > 0)).all()
    assert (codes.float() > 0 if value > 1 else codes.float() == 0).all()


@pytest.mark.parametrize("scaling", FOUND)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_nan_or_infinity_spoils_its_own_scale_and_no_other(backend, op, scaling, value, power_of_two):
    args = scaled(scaling, power_of_two=power_of_two)
    args["x"][-1, -3] = value
    _, scales = assert_right(backend, op, args)
    assert scales.flatten().isnan().nonzero().tolist() == [[scales.numel() - 1]]


@pytest.mark.parametrize("scaling", FOUND)
@pytest.mark.parametrize("aligned", [False, True])
def test_bytes_outside_the_view_reach_no_scale(backend, op, scaling, aligned):
    args = scaled(scaling, batch=(2, 3))
    expected = getattr(backend, op)(**args)
    assert_same_bits(getattr(backend, op)(**args | {"x": embedded(args["x"], aligned=aligned)}), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("batch", [1, 16, 1024])
def test_the_tensors_scale_waits_for_a_kernel_that_released_us_early(op, batch):
    pytest.importorskip("triton")
    from support.late_write import late_copy

    x = activations(Random(device="cuda"), batch, k=2048)["x"]
    quantize, late = getattr(torch.ops.decodeops, op), torch.full_like(x, math.nan)
    expected = quantize(x, per_tensor=True)
    late_copy(late.view(torch.uint8).flatten(), x.view(torch.uint8).flatten())
    assert_same_bits(quantize(late, per_tensor=True), expected)


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        *(("x", {"x": torch.zeros(2, k)}) for k in (0, 12)),
        *(("group_size", {"group_size": size}) for size in (0, 12, 2**24 + 8)),
        ("group_size", {"group_size": 128, "per_tensor": True}),
        ("group_size", {"group_size": 128, "scale": torch.ones(1)}),
        ("power_of_two", {"power_of_two": True, "scale": torch.ones(1)}),
        ("scale", {"scale": torch.ones(1, dtype=BF16)}),
        ("scale", {"scale": torch.ones(5, 1)}),
    ],
)
def test_refused(backend, op, argument, changes):
    assert_refused(backend, op, scaled("rows") | changes, argument)
