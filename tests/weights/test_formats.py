"""The quantisers round to the nearest value, and what they return goes straight into the ops."""

import math
import re
from functools import partial

import pytest
import torch

import decodeops
from decodeops import formats
from support.marks import each_float
from support.tensors import E4M3, F32, Random, assert_same_bits, bits
from support.weights import dequantize

QUANTISERS = {
    "int4": (formats.quantize_int4, "gemv_int4"),
    "int4-asymmetric": (partial(formats.quantize_int4, group_size=64, symmetric=False), "gemv_int4"),
    "int4-searched": (partial(formats.quantize_int4, search=True), "gemv_int4"),
    "int4-asymmetric-searched": (partial(formats.quantize_int4, symmetric=False, search=True), "gemv_int4"),
    "nvfp4": (formats.quantize_nvfp4, "fp4_gemv"),
}
each_format = pytest.mark.parametrize(("quantize", "op"), QUANTISERS.values(), ids=QUANTISERS)


def test_int4_packing():
    codes = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1]], dtype=torch.int8)
    words = formats.pack_int4(codes)
    assert words.tolist() == [[0x76543210, 0xFEDCBA98 - 2**32]]
    assert torch.equal(formats.unpack_int4(words), codes)


def test_fp4_packing():
    every_byte = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(formats.pack_fp4(formats.unpack_fp4(every_byte)), every_byte)
    assert formats.pack_fp4(torch.tensor([0.5, -6.0])).tolist() == [0xF1]


def test_fp4_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, -100, math.inf])
    assert formats.unpack_fp4(formats.pack_fp4(values)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -6, 6]


@each_float
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [32, 64, 512, None])
def test_int4_is_within_half_a_step(dtype, symmetric, group_size):
    weight = Random().normal((9, 288), dtype)
    weight[1], weight[2] = weight[1].abs() + 3, -weight[2].abs()
    packed = formats.quantize_int4(weight, group_size, symmetric)
    assert (packed.zeros is None) == symmetric
    assert (packed.scales.dtype, packed.scales.shape) == (dtype, (9, math.ceil(288 / (group_size or 288))))

    steps = packed.scales.float().repeat_interleave(packed.group_size, dim=1)[:, :288]
    # A scale that was rounded down falls short of the range by up to 15 of its roundoffs.
    assert ((dequantize(packed) - weight).abs() <= steps * (0.5 + 8 * torch.finfo(dtype).eps)).all()
    assert formats.unpack_int4(packed.weight).int().abs().amax(dim=1).ge(7).all()


@each_float
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_harms_no_group_and_helps_the_matrix(dtype, symmetric):
    weight = Random().normal((40, 512), dtype)
    rounded, searched = (
        (dequantize(formats.quantize_int4(weight, 128, symmetric, search=search)) - weight)
        .view(-1, 128)
        .norm(dim=1)
        for search in (False, True)
    )
    assert (searched <= rounded * (1 + 1e-6)).all()
    assert searched.norm() < 0.97 * rounded.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_search_finds_a_grid_that_fits_exactly(sign):
    """The extreme is 10 steps from 0 where 8 fit. Clipping it is cheaper than moving all the rest."""
    weight = sign * torch.arange(-8.0, 8).repeat(1, 32)
    weight[0, 0] = sign * -10
    packed = formats.quantize_int4(weight, None, search=True)
    assert packed.scales.item() == pytest.approx(sign)
    assert torch.equal(formats.unpack_int4(packed.weight), (sign * weight).clamp(-8, 7).to(torch.int8))


@pytest.mark.parametrize("group_size", ["auto", 64, 128, 160, 256])
def test_the_shapes_never_misstate_the_group_size(group_size):
    refusals = []
    for k in range(32, 1056, 32):
        weight, x = Random().normal((2, k)), Random(1).normal((k,))
        try:
            packed = formats.quantize_int4(weight, group_size)
            inferred = decodeops.gemv_int4(packed.weight, packed.scales, x)
        except (ValueError, RuntimeError) as error:
            refusals.append((k, str(error)))
        else:
            assert_same_bits(inferred, decodeops.gemv_int4(x=x, **packed._asdict()))
    size = 128 if group_size == "auto" else group_size
    assert all(k % size and re.search("(group_size|scales) must be", message) for k, message in refusals)


def test_the_default_group_size_is_128_wherever_that_is_safe():
    sizes = {k: formats.quantize_int4(torch.ones(1, k)).group_size for k in range(32, 1056, 32)}
    assert {k: size for k, size in sizes.items() if size != 128} == {192: 96, 288: 96}
    with pytest.raises(ValueError, match=r"got 128, .* use 96"):
        formats.quantize_int4(torch.ones(1, 192), 128)


def test_slices_of_a_large_matrix_join_up():
    weight = Random().normal((1030, 4096))
    whole, tail = (formats.quantize_int4(rows, symmetric=False) for rows in (weight, weight[1000:]))
    assert_same_bits([part[1000:] for part in whole[:3]], tail[:3])


@pytest.mark.parametrize("shape", [(128, 4), (1, 2), (130, 18), (256, 8), (2, 129, 6)], ids=str)
def test_swizzling_follows_cublas_and_comes_back(shape):
    scales = Random().integers(shape, 1, 0x7F, torch.uint8)
    rows, blocks = shape[-2:]
    m, j, across = torch.arange(rows)[:, None], torch.arange(blocks), math.ceil(blocks / 4)
    offsets = 512 * (m // 128 * across + j // 4) + 16 * (m % 32) + 4 * (m % 128 // 32) + j % 4

    swizzled = formats.swizzle_scales(scales.view(E4M3))
    assert swizzled.is_contiguous()
    assert swizzled.shape == (*shape[:-2], 128 * math.ceil(rows / 128), 4 * across)
    assert torch.equal(bits(swizzled).flatten(-2)[..., offsets], scales)
    assert bits(swizzled).count_nonzero() == scales.numel()
    assert_same_bits(formats.unswizzle_scales(swizzled.flatten(), shape), scales.view(E4M3))


@each_float
@pytest.mark.parametrize("shape", [(9, 96), (3, 9, 96)])
def test_nvfp4_takes_the_nearest_value(dtype, shape):
    weight = Random().normal(shape, dtype)
    packed = formats.quantize_nvfp4(weight)
    torch.testing.assert_close(packed.alpha[..., 0], weight.float().abs().amax(dim=(-2, -1)) / (6 * 448))

    steps = (packed.weight_scales.float() * packed.alpha[..., None]).repeat_interleave(16, dim=-1)
    candidates = steps[..., None] * formats.unpack_fp4(torch.arange(16, dtype=torch.uint8))
    least_error = (candidates - weight[..., None]).abs().amin(dim=-1)
    torch.testing.assert_close((dequantize(packed) - weight).abs(), least_error)


@each_format
def test_fields_go_straight_into_the_op(backend, quantize, op):
    random = Random()
    packed, x = quantize(random.normal((288, 20)).T), random.normal((3, 288))
    out = getattr(backend, op)(x=x, **packed._asdict())
    torch.testing.assert_close(out, x @ dequantize(packed).T, rtol=1e-5, atol=1e-4)


@each_format
@each_float
@pytest.mark.parametrize("rows", [slice(1, 2), slice(None)], ids=["one-row", "all-rows"])
def test_zero_rows_stay_exactly_zero(backend, quantize, op, dtype, rows):
    weight = Random().normal((4, 128), dtype)
    weight[rows] = 0
    packed = quantize(weight)
    assert packed[1].float().isfinite().all()
    assert dequantize(packed)[rows].eq(0).all()
    assert getattr(backend, op)(x=torch.ones(128, dtype=dtype), **packed._asdict())[rows].eq(0).all()


@each_format
@each_float
def test_extreme_weights_stay_finite(quantize, op, dtype):
    info = torch.finfo(dtype)
    for size in (info.tiny * info.eps, info.max):
        weight = torch.tensor([size, -size], dtype=dtype).repeat(1, 64)
        restored = dequantize(quantize(weight), torch.float64)
        assert ((restored - weight).abs() <= size).all()


@each_format
@each_float
@pytest.mark.parametrize("other_end", [-1, -0.9, -0.3, 0, 1])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_value_comes_back_in_its_own_dtype(quantize, op, dtype, other_end, sign):
    largest = torch.finfo(dtype).max
    weight = (sign * largest * torch.linspace(other_end, 1, 128, dtype=torch.float64)).to(dtype)[None]
    restored = dequantize(quantize(weight), dtype)
    assert (restored.double() - weight).abs().max() <= largest / 5  # About one of the widest steps


@each_float
def test_the_largest_value_keeps_the_largest_code(dtype):
    packed = formats.quantize_int4(torch.full((1, 32), torch.finfo(dtype).max, dtype=dtype))
    assert formats.unpack_int4(packed.weight).eq(7).all()


@each_format
@pytest.mark.parametrize(
    "weight",
    [
        torch.full((2, 32), math.nan),
        torch.full((2, 32), math.inf),
        torch.ones(2, 40),
        torch.ones(32),
        torch.ones(2, 0),
        torch.ones(2, 32, dtype=torch.int32),
    ],
    ids=["nan", "inf", "k40", "vector", "empty", "integers"],
)
def test_bad_weights_are_refused(quantize, op, weight):
    with pytest.raises(ValueError, match=r"quantize_\w+: weight must be .+, got "):
        quantize(weight)


@pytest.mark.parametrize(
    "call",
    [
        lambda: formats.quantize_int4(torch.ones(2, 96), group_size=48),
        lambda: formats.quantize_int4(torch.ones(2, 96), group_size=-1),
        lambda: formats.pack_int4(torch.full((1, 8), 8)),
        lambda: formats.pack_int4(torch.zeros(1, 8, dtype=F32)),
        lambda: formats.pack_fp4(torch.ones(3)),
        lambda: formats.pack_fp4(torch.full((2,), math.nan)),
        lambda: formats.unpack_int4(torch.zeros(1, 4, dtype=torch.uint8)),
        lambda: formats.unpack_fp4(torch.zeros(1, 4)),
        lambda: formats.swizzle_scales(torch.zeros(128, 4)),
        lambda: formats.swizzle_scales(torch.zeros(512, dtype=E4M3)),
        lambda: formats.unswizzle_scales(torch.zeros(512, dtype=E4M3), (129, 4)),
        lambda: formats.unswizzle_scales(torch.zeros(512, dtype=E4M3), (512,)),
    ],
)
def test_other_bad_arguments_are_refused(call):
    with pytest.raises(ValueError, match=r" must be .+, got "):
        call()
