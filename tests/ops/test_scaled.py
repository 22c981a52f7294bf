"""Products of 8-bit operands: every code, where each scale applies, refusals, and QServe's weights."""

import math
from itertools import product

import pytest
import torch

import decodeops
from cases import BY_NAME, scaled
from cases.scaled import BYTES, I8, QUANTIZATIONS, SCALINGS, name_of
from decodeops import formats, reference
from oracles import assert_right, expectations
from oracles.fusions import QUANTIZERS, SCHEMES
from oracles.scaled import has_wgmma
from support import backends, qserve
from support.memory import bytes_allocated
from support.planted import assert_caught
from support.refusals import assert_refused
from support.registry import run
from support.tensors import BF16, E4M3, E8M0, F16, F32, Copier, Random, assert_same_bits, bits, embedded

BLOCK = SCALINGS["block"]
ONE = torch.tensor(1.0)
each_kernel = pytest.mark.parametrize("rows", [1, 12, 20, 40])


def every_code(dtype):
    """Each is alone in its row, and they take turns at the 16 columns."""
    codes = torch.arange(256, dtype=torch.uint8)
    return (torch.eye(16, dtype=torch.uint8).repeat(16, 1) * codes[:, None]).view(dtype), codes.view(
        dtype
    ).float()


@pytest.mark.parametrize("dtype", BYTES, ids=name_of)
@pytest.mark.parametrize("x_dtype", [None, F16, BF16], ids=str)
def test_every_weight_code(backend, dtype, x_dtype):
    weight, values = every_code(dtype)
    x = torch.ones(16).to(x_dtype or dtype)
    out = backend.scaled_gemv(weight, ONE, x, None if x_dtype else ONE, out_dtype=F32)
    torch.testing.assert_close(out, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", BYTES, ids=name_of)
@pytest.mark.parametrize("rows", [16, 256])
def test_every_activation_code(backend, dtype, rows):
    x, values = every_code(dtype)
    weight = torch.ones(1, 16).to(dtype)
    out = torch.cat([backend.scaled_gemv(weight, ONE, part, ONE, out_dtype=F32) for part in x.split(rows)])
    torch.testing.assert_close(out[:, 0], values, rtol=0, atol=0, equal_nan=True)


@each_kernel
def test_each_scale_meets_its_own_block(backend, rows):
    weight, x = torch.ones(130, 144).to(E4M3), torch.ones(rows, 144).to(E4M3)
    weight_scales, x_scales = torch.tensor([[1.0, 2], [3, 5]]), torch.tensor([7.0, 11]).expand(rows, 2)
    out = backend.scaled_gemv(weight, weight_scales, x, x_scales, out_dtype=F32)
    assert out.tolist() == [[128 * 7 + 16 * 22] * 128 + [128 * 21 + 16 * 55] * 2] * rows


@each_kernel
@pytest.mark.parametrize("name", ["weight", "weight_scales", "x", "x_scales"])
def test_a_nan_reaches_its_outputs_alone(backend, name, rows):
    """K ends inside a unit, whose remainder lies over the start of the next row."""
    args = scaled.scaled(Random(), n=140, k=144, batch=rows, scaling=BLOCK)
    bits(args[name])[-1, 0] = -1
    (out,) = assert_right(backend, "scaled_gemv", args)
    assert out.isnan().sum() == {"weight": rows, "weight_scales": 12 * rows}.get(name, 140)


@each_kernel
@pytest.mark.parametrize("shared_by", ["block", "row", "row of x"])
def test_every_e8m0_scale(backend, shared_by, rows):
    """Code 0 is 2^-127, where a shift into an fp32 exponent would give 0, and 255 is NaN."""
    codes = torch.arange(256, dtype=torch.uint8)
    values = (codes.double() - 127).exp2().where(codes < 255, math.nan)
    weight, x = (torch.eye(1, 144).expand(count, -1).to(E4M3) for count in (256, rows))
    if shared_by == "row":
        out = backend.scaled_gemv(weight, codes.view(E8M0), x, ONE, out_dtype=F32)[-1]
    elif shared_by == "row of x":
        out = backend.scaled_gemv(x, ONE, weight, codes.view(E8M0), out_dtype=F32)[:, -1]
    else:
        codes, values = (each[[0, 1, 126, 127, 128, 254, 255]] for each in (codes, values))
        weight, scales = (
            weight[:1].expand(len(codes), 1, -1),
            codes.view(E8M0)[:, None, None].expand(-1, 1, 2),
        )
        out = backend.scaled_gemv(weight, scales, x.expand(len(codes), -1, -1), ONE, out_dtype=F32)[:, -1, 0]
    torch.testing.assert_close(out.double(), values, rtol=0, atol=0, equal_nan=True)


@each_kernel
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_float_x_is_exact_over_its_whole_range(backend, dtype, rows):
    """The huge value meets a zero weight."""
    info, weight = torch.finfo(dtype), torch.eye(1, 16).to(E4M3)
    x = torch.zeros(rows, 16, dtype=dtype)
    x[:, 0], x[:, 1] = max(info.tiny, 2.0**-60), min(info.max, 2.0**60)
    assert torch.equal(backend.scaled_gemv(weight, ONE, x), x[:, :1])


@each_kernel
def test_a_gated_x_is_rounded_to_its_dtype(backend, rows):
    """3 * 3 * 29 is 261, which bf16 rounds to 260."""
    x = torch.tensor([3.0, 29.0], dtype=BF16).repeat_interleave(16).expand(rows, -1)
    out = backend.scaled_gemv(torch.ones(1, 16).to(E4M3), ONE, x, x_gate="relu2", out_dtype=F32)
    assert out.eq(16 * 260).all()


def quantizing(scheme, dtype, make=scaled.scaled, **options):
    common = {"n": 16, "k": 272, "x_dtype": BF16, "out_dtype": F32, "scaling": BLOCK}
    return make(Random(), dtype=dtype, quantize_x=scheme, **common | options)


each_quantizer = pytest.mark.parametrize(
    ("scheme", "dtype"), list(product(QUANTIZATIONS, (E4M3, I8))), ids=lambda value: str(value).split(".")[-1]
)


@backends.on_kernels
@each_quantizer
@pytest.mark.parametrize(("rows", "invariant"), [(1, False), (1, True), (256, False)])
def test_x_is_quantised_for_many_rows_and_not_for_one(backend, scheme, dtype, rows, invariant):
    args = quantizing(scheme, dtype, batch=rows, batch_invariant=invariant)
    exact, quantized = expectations("scaled_gemv", args)[0].choices
    is_quantized = (rows > 1 or invariant) and (dtype == I8 or has_wgmma())
    (quantized if is_quantized else exact).check(backend.scaled_gemv(**args))


@backends.on_kernels
@each_quantizer
def test_x_gets_the_codes_of_the_quantisers(backend, scheme, dtype):
    """An identity shows each code times its scale. Some rows are zero, tiny, huge, or not finite."""
    if dtype == E4M3 and not has_wgmma():
        pytest.skip("needs the FP8 tensor cores")
    args = quantizing(scheme, dtype, k=144, batch=6, batch_invariant=True)
    x = args["x"].mul_(torch.tensor([1, 0, 2.0**-40, 2.0**40, 1, 1])[:, None])
    x[4, 3], x[5, 130] = math.nan, math.inf
    args |= {"weight": torch.eye(144).to(dtype), "weight_scales": ONE}
    codes, scales = QUANTIZERS[dtype](x, args.get("x_scales"), **SCHEMES.get(scheme, {}))
    expected = reference.scaled_gemv(args["weight"], ONE, codes, scales, out_dtype=F32)
    torch.testing.assert_close(backend.scaled_gemv(**args), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", ["row", "group"])
def test_a_quantised_row_does_not_feel_the_other_rows(backend, scheme):
    args = quantizing(scheme, E4M3, scaled.fused, batch=140, batch_invariant=True)
    whole = backend.scaled_gemv(**args)
    for rows in (slice(139, 140), slice(3, 9), slice(30, 97)):
        part = args | {name: args[name][rows] for name in ("x", "residual")}
        assert_same_bits(backend.scaled_gemv(**part), whole[rows])


@each_quantizer
def test_a_wrong_quantiser_is_caught(scheme, dtype):
    args = quantizing(scheme, dtype, scaled.fused, batch=32)
    (expected,) = expectations("scaled_gemv", args)

    def result(x, scheme):
        scale = args.get("x_scales", ONE / 30) if scheme == "tensor" else None
        codes, scales = QUANTIZERS[dtype](x, scale, **SCHEMES.get(scheme, {}))
        changes = {"x": codes, "x_scales": scales, "quantize_x": None, "norm_weight": None}
        return decodeops.scaled_gemv(**args | changes)

    x, unrounded = (decodeops.rmsnorm(args["x"].to(to), args["norm_weight"], 1e-3) for to in (BF16, F32))
    exact, quantized = decodeops.scaled_gemv(**args), result(x, scheme)
    expected.check(exact)
    expected.check(quantized)
    others = [result(x, other) for other in QUANTIZATIONS if other != scheme]
    for faulty in (torch.cat([exact[:16], quantized[16:]]), result(unrounded, scheme), *others):
        with pytest.raises(AssertionError, match="elements are wrong"):
            expected.check(faulty)


def test_a_tie_may_move_a_scale_in_its_own_row_alone():
    """The first row's largest value is normalised to 1 + 2^-8, which is a tie in bf16."""
    args = quantizing("row", I8, k=16, batch=2, norm_eps=0.0)
    args["x"][0], args["norm_weight"] = 1, Random().uniform((16,)).index_fill(0, torch.tensor(0), 1 + 2**-8)
    quantized = expectations("scaled_gemv", args)[0].choices[1]
    x = decodeops.rmsnorm(args["x"], args["norm_weight"], 0.0)
    for largest in (1, 1 + 2**-7):
        x[0, 0] = largest
        weights = args["weight"], args["weight_scales"]
        quantized.check(decodeops.scaled_gemv(*weights, *decodeops.quantize_int8(x), out_dtype=F32))
    assert quantized.slack[1].max() < quantized.slack[0].min() / 100


@pytest.mark.parametrize("rows", [1, 65])
def test_int8_sums_may_pass_32_bits(backend, rows):
    if backend.name == "emulator" and rows > 1:
        pytest.skip("too slow")
    weight, x = (torch.full((count, 2**17), -128, dtype=I8) for count in (16, rows))
    assert backend.scaled_gemv(weight, ONE, x, ONE).eq(2.0**31).all()


@each_kernel
def test_scales_come_before_bias_and_rounding(backend, rows):
    weight, x = (torch.full((count, 256), 448.0).to(E4M3) for count in (1, rows))  # The sum is beyond fp16
    out = backend.scaled_gemv(weight, ONE / 2**10, x, ONE / 2**9, torch.tensor([-97.0]), out_dtype=F16)
    assert out.eq(256 * 448**2 / 2**19 - 97).all()


@each_kernel
def test_a_bad_permutation_of_an_int8_x_gives_nan(backend, rows):
    args = scaled.w4a8(Random(), k=64, batch=rows, perm=torch.int64)
    args["x_perm"][5] = 2**40
    assert backend.gemv_int4(**args).isnan().all()


@pytest.mark.parametrize(
    "name",
    [
        "scaled_gemv-e4m3-e4m3-m17-block",
        "scaled_gemv-e4m3-e4m3-m35-block",
        "scaled_gemv-3d-x-block",
        "scaled_gemv-3d-x-row",
        "scaled_gemv-m2-to-f16",
        "scaled_gemv-e4m3-many-rows-row",
        "scaled_gemv-int8-many-rows-row",
        "scaled_gemv-e4m3-many-rows-block",
        "scaled_gemv-e8m0-scales-block-m2",
        "scaled_gemv-bf16-scales-block-m20",
        "scaled_gemv-x-gate-gelu-m2",
        "scaled_gemv-int8-quantize-group-m130-x-gate",
        "gemv_int4-int8-m17-g128",
    ],
)
def test_any_layout_on_every_path(backend, name):
    case = BY_NAME[name]
    args = case.args()
    for key, tensor in args.items():
        if isinstance(tensor, torch.Tensor):
            args[key] = embedded(
                tensor, aligned=key in ("weight", "x"), inner_step=1 + key.endswith("_scales")
            )
    assert_right(backend, case.op, args)


@backends.on("emulator", "cuda")
def test_few_rows_copy_nothing(backend):
    """Engines hold the scales of groups column by column."""
    args = scaled.scaled(Random(device=backend.device), n=256, batch=4, scaling=BLOCK)
    args |= {"weight": embedded(args["weight"]), "x_scales": args["x_scales"].T.contiguous().T}
    assert bytes_allocated(backend.device, lambda: backend.scaled_gemv(**args)) == 4 * 256 * BF16.itemsize


@backends.on_kernels
@pytest.mark.parametrize("options", [{}, {"x_gate": "silu"}, {"quantize_x": "group"}], ids=str)
def test_scratch_is_at_most_a_copy_of_x(backend, options):
    args = scaled.scaled(Random(device=backend.device), n=16, k=1024, batch=128, x_dtype=BF16, **options)
    result, copy = (128 * columns * BF16.itemsize for columns in (16, 1024))
    assert bytes_allocated(backend.device, lambda: backend.scaled_gemv(**args)) <= result + copy


@pytest.mark.cuda
def test_scratch_does_not_grow_with_k():
    """A copy of x would take 256 MiB. A row's bits are the same in any pass."""
    options = {"n": 16, "k": 32768, "batch": 4096, "x_dtype": BF16, "batch_invariant": True}
    args, results = scaled.scaled(Random(device="cuda"), **options), []
    taken = bytes_allocated("cuda", lambda: results.append(decodeops.scaled_gemv(**args)))
    assert taken <= results[0].nbytes + 2**27
    assert_same_bits(decodeops.scaled_gemv(**args | {"x": args["x"][::511]}), results[0][::511])


def test_stacked_gates_that_would_straddle_blocks_are_refused(backend):
    args = scaled.fused(Random(), n=150, scaling=BLOCK, gate_layout="stacked")
    with pytest.raises(RuntimeError, match="multiple of 16 rows when gates are stacked"):
        run(backend, "scaled_gemv", args)


@pytest.mark.parametrize("make", [scaled.scaled, scaled.w4a8], ids=["block", "w4a8"])
def test_a_row_does_not_feel_the_other_rows(backend, make):
    op, options = ("scaled_gemv", {"scaling": BLOCK}) if make is scaled.scaled else ("gemv_int4", {})
    args = make(Random(), n=5, k=1056, batch=70, batch_invariant=True, out_dtype=F32, **options)
    (whole,) = run(backend, op, args)
    for rows in (slice(69, 70), slice(3, 9), slice(30, 63)):
        assert_same_bits(
            run(backend, op, args | {name: args[name][rows] for name in ("x", "x_scales")}), whole[rows]
        )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["e4m3-many-rows-row", "int8-many-rows-row", "e4m3-many-rows-block"])
def test_many_rows_replay(name):
    case = BY_NAME[f"scaled_gemv-{name}"]
    args = Copier("cuda")(case.args())
    decodeops.scaled_gemv(**args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decodeops.scaled_gemv(**args)
    args["x_scales"] *= 3
    graph.replay()
    expectations(case.op, args)[0].check(out)


@pytest.mark.parametrize("dtype", [E4M3, I8], ids=name_of)
def test_a_dropped_column_or_a_neighbours_scale_is_caught(dtype):
    args = scaled.scaled(Random(), k=16384, dtype=dtype, scaling=BLOCK)
    bits(args["x"])[:, -1] = 0x70
    assert_caught("scaled_gemv", args, {"x": bits(args["x"]).index_fill(1, torch.tensor(-1), 0).view(dtype)})
    for name in ("weight_scales", "x_scales"):
        assert_caught(
            "scaled_gemv", args, {name: torch.cat([args[name][:, :-1], args[name][:, -2:-1]], dim=1)}
        )


@pytest.mark.parametrize("name", ["e4m3-many-rows-row", "e4m3-many-rows-block"])
def test_a_dropped_column_is_caught_among_many_rows(name):
    args = BY_NAME[f"scaled_gemv-{name}"].args()
    assert_caught("scaled_gemv", args, {"x": bits(args["x"]).index_fill(2, torch.tensor(-1), 0).view(E4M3)})


FP8, FLOAT_X, W4A8 = "scaled_gemv-e4m3-e4m3-m9-row", "scaled_gemv-e4m3-bf16-m9-row", "gemv_int4-int8-m9-g128"
STATIC, X_GATE = "scaled_gemv-e4m3-quantize-tensor-m2", "scaled_gemv-x-gate-silu-m2"
REFUSALS = {
    "raw-bytes": (FP8, {"weight": torch.zeros(40, 272, dtype=torch.uint8)}),
    "column-major-weight": (FP8, {"weight": torch.zeros(272, 40, dtype=I8).T}),
    "k-of-8": (FP8, {"weight": torch.zeros(40, 8, dtype=I8)}),
    "transposed-row-scales": (FP8, {"weight_scales": torch.ones(1, 40)}),
    "groups-of-single-rows": (FP8, {"weight_scales": torch.ones(40, 3)}),
    "f16-scales": (FP8, {"weight_scales": torch.ones(40, dtype=F16)}),
    "no-x-scales": (FP8, {"x_scales": None}),
    "groups-of-64": (FP8, {"x_scales": torch.ones(9, 5)}),
    "scales-of-a-float-x": (FLOAT_X, {"x_scales": ONE}),
    "norm-of-an-fp8-x": (FP8, {"norm_weight": torch.ones(272)}),
    "quantize-an-fp8-x": (FP8, {"quantize_x": "row"}),
    "quantize-to-e5m2": ("scaled_gemv-e5m2-bf16-m2", {"quantize_x": "row"}),
    "quantize-without-its-scale": (STATIC, {"x_scales": None}),
    "quantize-under-two-scales": (STATIC, {"x_scales": torch.ones(2)}),
    "a-scale-that-would-be-found": ("scaled_gemv-e4m3-quantize-row-m2", {"x_scales": ONE}),
    "gate-of-an-fp8-x": (X_GATE, {"x": torch.zeros(2, 288).to(E4M3)}),
    "gate-of-k-columns": (X_GATE, {"x": torch.zeros(2, 144)}),
    "gate-and-norm": (X_GATE, {"norm_weight": torch.ones(144)}),
    "fp8-result": (FP8, {"out_dtype": E4M3}),
    "gated-stack": ("scaled_gemv-typical", {"gated": True}),
    "fp8-x-under-int4": (W4A8, {"x": torch.zeros(9, 640).to(E4M3)}),
    "int8-x-without-scales": (W4A8, {"x_scales": None}),
    "groups-of-x-under-int4": (W4A8, {"x_scales": torch.ones(9, 5)}),
}


@pytest.mark.parametrize(("name", "change"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, name, change):
    case, (argument,) = BY_NAME[name], change
    assert_refused(backend, case.op, case.args() | change, f"{argument} must be")


@pytest.mark.parametrize("kind", ["per_channel", "per_group"])
def test_qserve_weights_convert_exactly(kind):
    stored, matrix = getattr(qserve, kind)(Random(), 96, 384)
    packed = getattr(formats, f"from_qserve_{kind}")(**stored)
    assert torch.equal(decodeops.dequantize_int4(**packed._asdict(), out_dtype=F32).double(), matrix)


def test_qserve_rows_of_zeros():
    by_channel, by_group = (make(Random(), 32, 128)[0] for make in (qserve.per_channel, qserve.per_group))
    for tensor in (by_channel["wscales"], by_channel["w_szs"], by_group["zeros"], by_group["scales_i8"]):
        tensor.zero_()
    for packed in (formats.from_qserve_per_channel(**by_channel), formats.from_qserve_per_group(**by_group)):
        assert decodeops.dequantize_int4(**packed._asdict()).eq(0).all()


@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        ("per_channel", "kernel", lambda stored: stored["kernel"][:16]),
        ("per_channel", "wscales", lambda stored: stored["wscales"][1:]),
        ("per_channel", "w_szs", lambda stored: stored["wscales"] / 2),
        ("per_channel", "w_szs", lambda stored: stored["wscales"] * 200),
        ("per_channel", "w_szs", lambda stored: stored["w_szs"] * math.nan),
        ("per_group", "kernel", lambda stored: stored["kernel"][:, :32]),
        ("per_group", "scales_i8", lambda stored: stored["scales_i8"].T),
        ("per_group", "zeros", lambda stored: stored["zeros"] + 1),
    ],
)
def test_qserve_refusals(kind, name, change):
    stored, _ = getattr(qserve, kind)(Random(), 32, 256)
    with pytest.raises(ValueError, match=f"^from_qserve_{kind}: {name} must be .+, got "):
        getattr(formats, f"from_qserve_{kind}")(**stored | {name: change(stored)})


@pytest.mark.parametrize("quantize", [decodeops.quantize_fp8, decodeops.quantize_int8])
@pytest.mark.parametrize("options", [{}, {"group_size": 128}, {"per_tensor": True}], ids=str)
def test_the_quantisers_feed_it(backend, quantize, options):
    random = Random()
    weight, x = random.normal((24, 272)), random.normal((2, 3, 272))
    out, exact = backend.scaled_gemv(*quantize(weight), *quantize(x, **options)), x @ weight.T
    assert (out - exact).norm() < 0.06 * exact.norm()
