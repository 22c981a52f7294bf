"""The meaning of every code and bit position, and values at the edges of the GEMVs' arithmetic."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import decodeops
from cases import gemv
from oracles import assert_right
from oracles.scaled import has_wgmma
from support.marks import each_float
from support.tensors import BF16, E4M3, F16, F32, FLOATS, Random, assert_same_bits

each_op = pytest.mark.parametrize(
    ("op", "make"), [("gemv_int4", gemv.int4), ("fp4_gemv", gemv.fp4)], ids=["int4", "fp4"]
)
EVERY_NIBBLE = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2], dtype=torch.uint8)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@each_float
def test_int4_codes(backend, dtype):
    out = backend.gemv_int4(EVERY_NIBBLE.view(torch.int32), torch.ones(1, 1), torch.eye(32, dtype=dtype))
    assert out[:, 0].tolist() == [*range(8), *range(-8, 0)] * 2


@each_float
def test_fp4_codes(backend, dtype):
    out = backend.fp4_gemv(EVERY_NIBBLE, torch.tensor([[1.0, 2.0]]).to(E4M3), torch.eye(32, dtype=dtype))
    assert out[:, 0].tolist() == E2M1 + [2 * value for value in E2M1]


def test_fp4_activation_codes(backend):
    one_hot = torch.eye(32, dtype=torch.uint8) * 2  # The code of 1.0
    weight, ones = one_hot[:, 0::2] | one_hot[:, 1::2] << 4, torch.ones(32, 2).to(E4M3)
    out = backend.fp4_gemv(weight, ones, EVERY_NIBBLE, torch.tensor([[1.0, 2.0]]).to(E4M3))
    assert out.dtype == F16
    assert out[0].tolist() == E2M1 + [2 * value for value in E2M1]


@each_float
@pytest.mark.parametrize("code", [0, 7, -8])
def test_codes_at_their_zero_point_give_exactly_zero(backend, dtype, code):
    weight = torch.full((20, 128), (code & 0xF) * 0x11, dtype=torch.uint8).view(torch.int32)
    x = torch.stack([torch.ones(256, dtype=dtype), Random().normal((256,), dtype)])
    out = backend.gemv_int4(weight, torch.ones(20, 2), x, torch.full((20, 2), code, dtype=torch.int8))
    assert out.eq(0).all()


def test_alpha_comes_before_bias_and_rounding(backend):
    sixes, scales = torch.full((1, 128), 0x77, dtype=torch.uint8), torch.full((1, 16), 448.0).to(E4M3)
    x = torch.full((256,), 100.0, dtype=F16)  # The sum is far beyond fp16
    out = backend.fp4_gemv(sixes, scales, x, alpha=torch.tensor(2.0**-20), bias=torch.tensor([-60.0]))
    assert out.item() == 256 * 6 * 448 * 100 / 2**20 - 60


@each_op
@pytest.mark.parametrize(
    ("dtype", "power"), [(F16, -18), (BF16, -80), (BF16, 80), (F32, -80), (F32, 80)], ids=str
)
def test_activations_of_any_size(backend, op, make, dtype, power):
    args = make(Random(), batch=2, dtype=dtype)
    args["x"][0] *= 2.0**power
    assert_right(backend, op, args)


@each_op
@each_float
def test_zero_activations_give_zero(backend, op, make, dtype):
    args = make(Random(), batch=2, dtype=dtype)
    args["x"][0] = 0
    (out,) = assert_right(backend, op, args)
    assert out[0].eq(0).all()


@pytest.mark.parametrize(
    ("op", "dtype"), [pair for pair in product(gemv.MAKERS, FLOATS) if pair != ("gemv", F32)], ids=str
)
@pytest.mark.parametrize("batch", [1, 3, 16, 20])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_activation_reaches_its_row_alone(backend, op, dtype, batch, value):
    args = gemv.MAKERS[op](Random(), batch=batch, dtype=dtype)
    clean = getattr(backend, op)(**args)
    args["x"][-1, 300] = value
    out = getattr(backend, op)(**args)
    assert not out[-1].isfinite().any()
    assert torch.equal(out[:-1], clean[:-1])


@pytest.mark.parametrize(
    ("op", "make", "name", "dtype"),
    [
        *(("gemv_int4", gemv.int4, "scales", dtype) for dtype in FLOATS),
        *(("fp4_gemv", gemv.fp4, "weight_scales", dtype) for dtype in (*FLOATS, gemv.FP4)),
        ("fp4_gemv", gemv.fp4, "x_scales", gemv.FP4),
    ],
)
def test_a_nan_scale_reaches_its_outputs_alone(backend, op, make, name, dtype):
    args = make(Random(), batch=3, dtype=dtype)
    args[name][2, 1] = math.nan
    (out,) = assert_right(backend, op, args)
    assert (out[2] if name == "x_scales" else out[:, 2]).isnan().all()


@pytest.mark.parametrize("k", [32, 96, 128, 384])
@pytest.mark.parametrize("batch", [1, 9, 100])
def test_the_padding_after_k_takes_no_scale_of_another_row(backend, batch, k):
    args = gemv.int4(Random(), n=16, k=k, batch=batch)
    args["scales"][8, 0] = math.nan
    (out,) = assert_right(backend, "gemv_int4", args)
    assert out.isnan().any(0).nonzero().flatten().tolist() == [8]


@pytest.mark.parametrize("batch", [1, 16, 20])
def test_a_nan_weight_reaches_its_output_alone(backend, batch):
    """K ends inside a chunk, whose remainder lies over the start of the next row."""
    args = gemv.plain(Random(), k=72, batch=batch)
    args["weight"][2, 0] = math.nan
    (out,) = assert_right(backend, "gemv", args)
    assert out.isnan().any(dim=0).nonzero().tolist() == [[2]]


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_many_rows_round_int4_as_the_dequantiser_does(backend, dtype, batch_invariant):
    """Each row of x picks one weight, and tripling it shows whether it was rounded first."""
    args = gemv.int4(Random(), k=128, group=32, zeros=8, dtype=dtype)
    args["x"] = 3 * torch.eye(128, dtype=dtype)
    stored = (args["weight"], args["scales"], args["zeros"])
    rounded, exact = (
        (3 * decodeops.dequantize_int4(*stored, out_dtype=each).float()).to(dtype).T
        for each in (dtype, torch.float32)
    )
    assert not torch.equal(rounded, exact)
    out = backend.gemv_int4(**args, batch_invariant=batch_invariant)
    rounds = backend.name != "reference" and has_wgmma() and not batch_invariant
    assert torch.equal(out, rounded if rounds else exact)


@pytest.mark.parametrize("k", [32, 128])
def test_a_zero_point_beyond_fp16s_range_leaves_no_trace(backend, k):
    """Every weight is 0, but a code of 0 after the end of a row would be -70,000."""
    weight = torch.full((16, k // 8), 0x77777777, dtype=torch.int32)
    scales = torch.full((16, k // 32), 1e4, dtype=torch.float16)
    x, zeros = torch.ones(128, k, dtype=torch.float16), torch.full(scales.shape, 7, dtype=torch.int8)
    assert backend.gemv_int4(weight, scales, x, zeros).eq(0).all()


def test_many_rows_take_parameters_in_grad_mode(backend):
    args = gemv.plain(Random(), batch=17, bias=BF16)
    expected = backend.gemv(**args)
    weight, bias = (torch.nn.Parameter(args[name].to(backend.device)) for name in ("weight", "bias"))
    assert torch.equal(backend.gemv(weight, args["x"].to(backend.device), bias).detach().cpu(), expected)


def test_many_rows_of_fp16_keep_weights_outside_its_range(backend):
    weight = torch.full((8, 4), 0x77777777, dtype=torch.int32)
    x = torch.full((2049, 32), 2**-10, dtype=torch.float16)
    assert (backend.gemv_int4(weight, torch.full((8, 1), 2.0**14), x) == 32 * 7 * 2**4).all()


@pytest.mark.parametrize("n", [16, 17, 20])
def test_many_rows_add_the_bias_before_they_round(backend, n):
    """Each product is 257, which bf16 would round to 256."""
    x = torch.zeros(2049, 32, dtype=BF16)
    x[:, :2] = torch.tensor([256, 1])
    ones, bias = torch.ones(n, 32, dtype=BF16), torch.full((n,), -256, dtype=BF16)
    nibbles = torch.full((n, 4), 0x11111111, dtype=torch.int32)
    assert (backend.gemv(ones, x, bias) == 1).all()
    assert (backend.gemv_int4(nibbles, ones[:, :1], x, bias=bias) == 1).all()
    assert (backend.scaled_gemv(ones.to(torch.int8), torch.ones(1), x, bias=bias) == 1).all()


def cancelling_operands(m, n, k, dtype):
    """Small integers whose products sum to exactly 0, after growing far beyond what 16 bits hold exactly."""
    random = Random(device="cuda")
    x, weight = random.integers((m, k // 2), 0, 4), random.integers((n, k // 2), 0, 8)
    order = random.permutation(k // 2)
    return torch.cat([x, x[:, order]], 1).to(dtype), torch.cat([weight, -weight[:, order]], 1).to(dtype)


# With so few outputs for their inputs, cuBLAS splits K. On an H200, torch's own product gets each of these
# wrong: the first four by adding the parts in 16 bits, and the others by leaving out the end of K.
SPLIT_K_SHAPES = [
    *[(17, 4100, 2048), (17, 100, 11008), (24, 4100, 14336), (17, 512, 262144)],
    *[(24, 512, 53256), (512, 24, 131080)],
]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), SPLIT_K_SHAPES)
def test_many_rows_sum_all_of_k_in_fp32(m, n, k, dtype):
    x, weight = cancelling_operands(m, n, k, dtype)
    for bias in (None, weight.new_full((n,), 3)):
        assert decodeops.gemv(weight, x, bias).eq(0 if bias is None else 3).all()


@pytest.mark.cuda
@pytest.mark.parametrize("k", [16384, 53280])
@pytest.mark.parametrize("n", [100, 128])
def test_many_rows_sum_quantised_weights_as_exactly(n, k):
    x, weight = cancelling_operands(2100, n, k, BF16)
    codes, ones = weight.to(torch.int8), weight.new_ones(n, 1)
    nibbles, one = (codes[:, 0::2] & 0xF | codes[:, 1::2] << 4).view(torch.int32), ones[0].float()
    assert decodeops.gemv_int4(nibbles, ones, x).eq(0).all()
    assert decodeops.scaled_gemv(codes, one, x).eq(0).all()
    assert decodeops.scaled_gemv(codes, one, x.to(torch.int8), one).eq(0).all()


@pytest.mark.parametrize("op", gemv.MAKERS)
def test_fusions_are_batch_invariant(backend, op):
    args = gemv.fused(op, Random(), k=1056, batch=70, batch_invariant=True)
    whole = getattr(backend, op)(**args)
    for rows in (slice(69, 70), slice(3, 9), slice(30, 63)):
        part = args | {name: args[name][rows] for name in ("x", "residual")}
        assert_same_bits(getattr(backend, op)(**part), whole[rows])


ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
    "swiglu_oai": lambda x: x * torch.sigmoid(1.702 * x),
}
SUMS = torch.tensor([0, 1e-3, 0.5, 1, 2.5, 6, 8, 30, 200, 1e6]).repeat(2) * torch.tensor([1] * 10 + [-1] * 10)
each_kernel = pytest.mark.parametrize("rows", [1, 20])


def through_the_epilogue(backend, sums, rows, **options):
    """The weights are zeros, so the bias is the sum."""
    weight, x = torch.zeros(len(sums), 8, dtype=BF16), torch.ones(rows, 8, dtype=BF16)
    return backend.gemv(weight, x, sums, out_dtype=F32, **options)[-1].double()


@each_kernel
@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "swiglu_oai"])
def test_activations_without_a_gate(backend, name, rows):
    sums = torch.cat([SUMS, torch.tensor([math.nan])])
    out = through_the_epilogue(backend, sums, rows, activation=name)
    torch.testing.assert_close(out, ACTIVATIONS[name](sums.double()), rtol=1e-6, atol=2e-6, equal_nan=True)


@each_kernel
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("layout", "limit"), [(None, 7.0), ("stacked", 7.0), ("interleaved", None)])
def test_gates(backend, name, layout, limit, rows):
    """The limit holds a gate from above alone, and lets NaN through."""
    pairs = torch.cartesian_prod(*(F.pad(each, (0, 1), value=math.nan) for each in (SUMS, SUMS[2::4])))
    sums = (pairs.T if layout == "stacked" else pairs).flatten()
    options = {"gated": True, "activation": name, "gate_layout": layout, "gate_limit": limit}
    out = through_the_epilogue(backend, sums, rows, **options)

    gate, up = pairs.double().T
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    up = up + (name == "swiglu_oai")
    expected = ACTIVATIONS[name](gate) * up
    assert torch.equal(out.isnan(), expected.isnan())
    assert not ((out - expected).abs() > 1e-6 * expected.abs() + 2e-6 * up.abs()).any()


@pytest.mark.cuda
@pytest.mark.parametrize("op", gemv.MAKERS)
@pytest.mark.parametrize(
    ("n", "k"), [(4096, 14336), (2048, 8192), (5120, 14336), (4096, 2048), (28672, 4096)]
)
def test_whole_layers_are_batch_invariant(op, n, k):
    """Their tiles, and their MMAs, change with the rows. How K is shared must not."""
    args = gemv.MAKERS[op](Random(0, "cuda"), n=n, k=k, batch=600, out_dtype=F32, batch_invariant=True)
    whole = getattr(decodeops, op)(**args)
    for rows in (1, 2, 8, 9, 70, 130):
        assert_same_bits(getattr(decodeops, op)(**args | {"x": args["x"][:rows]}), whole[:rows])
