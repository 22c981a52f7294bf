"""moe_gemv's edges, refusals and bounds, and the expert layer."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import decodeops
from cases import BY_NAME, experts, gemv
from cases.scaled import QUANTIZATIONS
from decodeops import formats, reference
from decodeops.linear import ExpertWeights, expert_layer
from decodeops.reference.experts import expert_matrix
from oracles import assert_right, expectations
from oracles.scaled import has_wgmma
from support import backends
from support.graphs import capture
from support.memory import bytes_allocated
from support.planted import assert_caught
from support.refusals import assert_refused
from support.tensors import (
    BF16,
    E4M3,
    F16,
    F32,
    Copier,
    Random,
    assert_same_bits,
    bits,
    embedded,
    storage_bytes,
)
from support.weights import dequantize

OP = "moe_gemv"
each_format = pytest.mark.parametrize("setting", experts.FORMATS.values(), ids=experts.FORMATS)
WEIGHT_PARTS = ("weight", "weight_scales", "zeros")


@each_format
def test_a_dropped_column_is_caught(setting):
    args = experts.product(Random(), k=8192, **setting)
    assert_caught(OP, args, {"x": args["x"].index_fill(1, torch.tensor(-1), 0)})


def test_faults_in_routing_are_caught():
    args = BY_NAME["moe_gemv-fused-typical"].args()
    assert_caught(OP, args, {"expert_ids": args["expert_ids"].flip(1)})
    assert_caught(OP, args, {"routing_weights": args["routing_weights"] * 1.02})
    assert_caught(OP, args, {"input_scales": args["input_scales"].roll(1)})
    assert_caught(OP, args, {"bias": args["bias"].roll(1, dims=0)})
    gated = experts.product(Random(), gated=True, norm=BF16)
    assert_caught(OP, gated, {"gate_layout": "interleaved"})
    assert_caught(OP, gated, {"norm_weight": gated["norm_weight"].roll(1)})
    assert_caught(OP, gated, {"weight": gated["weight"].roll(20, dims=1)})


def test_fp8_blocks_are_128_on_each_side():
    scales = torch.tensor([[[1.0, 2.0], [3.0, 5.0]]])
    weight, x = torch.ones(1, 129, 144).to(E4M3), torch.ones(1, 144)
    out = reference.moe_gemv(weight, x, torch.tensor([[0]]), scales).flatten().tolist()
    assert out == [128 * 1 + 16 * 2] * 128 + [128 * 3 + 16 * 5]


@each_format
@pytest.mark.parametrize("batch", [1, 3])
def test_experts_out_of_use_reach_no_result(backend, setting, batch):
    args = experts.product(Random(), experts=8, n=16, k=288, batch=batch, **setting)
    expected = backend.moe_gemv(**args)
    unused = sorted(set(range(8)) - set(args["expert_ids"].flatten().tolist()))
    for name in args.keys() & WEIGHT_PARTS:
        bits(args[name]).view(torch.uint8)[unused] = 0xFF
    assert_same_bits(backend.moe_gemv(**args), expected)


@pytest.mark.parametrize("batch", [1, 3, 70])
@pytest.mark.parametrize("options", gemv.ACTIVATIONS.values(), ids=gemv.ACTIVATIONS)
def test_an_absent_expert_has_no_bias(backend, options, batch):
    args = experts.product(Random(), experts=1, all_experts=2, n=16, k=16, batch=batch, bias=F32, **options)
    assert backend.moe_gemv(**args)[args["expert_ids"] == 1].eq(0).all()


@pytest.mark.parametrize("batch", [1, 3, 70])
def test_the_steps_of_the_epilogue_come_in_order(backend, batch):
    """Both sums are 16. Scaled they are 12, with their biases 10 and -3, and clamped 4 and -3."""
    options = {"alpha": ones(1, 1) * 3, "input_scales": ones(1) / 4, "gate_limit": 4.0, "activation": "relu2"}
    out = backend.moe_gemv(
        ones(1, 16, 16, dtype=BF16),
        ones(batch, 16, dtype=BF16),
        torch.zeros(batch, 1, dtype=torch.int32),
        bias=torch.tensor([[-2.0] * 8 + [-15.0] * 8]),
        gated=True,
        routing_weights=ones(batch, 1) / 2,
        residual=ones(batch, 8, dtype=BF16),
        **options,
    )
    assert out.eq(4**2 * -3 / 2 + 1).all()


def test_an_fp8_x_is_not_rounded(backend):
    weight, x, scale = ones(1, 8, 16, dtype=E4M3), ones(2, 16, dtype=E4M3), ones(2) + 2**-12
    out = backend.moe_gemv(weight, x, torch.zeros(2, 1, dtype=torch.int32), x_scales=scale, out_dtype=F32)
    assert out.eq(16 + 2**-8).all()


@backends.on_kernels
@pytest.mark.parametrize("scheme", QUANTIZATIONS)
@pytest.mark.parametrize(("batch", "invariant"), [(1, False), (1, True), (300, False)])
def test_x_is_quantised_for_many_tokens_and_not_for_one(backend, scheme, batch, invariant):
    shape = {"experts": 2, "n": 16, "k": 144, "batch": batch, "out_dtype": F32}
    args = experts.product(Random(), "fp8", quantize_x=scheme, batch_invariant=invariant, **shape)
    exact, quantized = expectations(OP, args)[0].choices
    (quantized if (batch > 1 or invariant) and has_wgmma() else exact).check(backend.moe_gemv(**args))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("bad_id", [-1, 1, 8, 2**31 - 1, 2**32 + 2, -(2**63)])
def test_a_choice_that_is_not_here_adds_nothing(backend, batch, bad_id):
    args = experts.product(Random(), k=64, batch=batch, x_for_each=True, first_expert=2, bias=F32)
    args["expert_ids"] = args["expert_ids"].long() + 2
    expected = backend.moe_gemv(**args)
    args["expert_ids"][0, 1], args["x"][0, 1], expected[0, 1] = bad_id, math.nan, 0
    assert_same_bits(assert_right(backend, OP, args), expected)

    weights = torch.ones(batch, 2)
    weights[0, 1] = math.nan
    assert_same_bits(backend.moe_gemv(**args, routing_weights=weights)[0], expected[0, 0])


@pytest.mark.parametrize("batch", [1, 2, 9])
def test_a_token_may_choose_an_expert_twice(backend, batch):
    args = experts.product(Random(), n=16, k=512, batch=batch, top_k=3, x_for_each=True)
    assert_right(backend, OP, args | {"expert_ids": torch.full((batch, 3), 4)})


@pytest.mark.cuda
@pytest.mark.parametrize("batch", [1, 5])
def test_only_the_promised_arguments_are_read_early(batch):
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    from support.late_write import late_copy

    for promises in (False, True):
        case = BY_NAME["moe_gemv-fused-typical"]
        original = Copier("cuda")(case.args(batch=batch, quantized_x=False))
        expected = decodeops.moe_gemv(**original)
        for name in original.keys() - ({*WEIGHT_PARTS, "expert_ids"} if promises else set()):
            args = Copier("cuda")(original)
            late_copy(storage_bytes(args[name]).fill_(0xFF), storage_bytes(original[name]))
            assert_same_bits(
                decodeops.moe_gemv(**args, constant_experts=promises), expected, f"with a late {name}"
            )


@each_format
def test_nan_stays_in_its_token(backend, setting):
    args = experts.product(Random(), experts=2, n=16, k=64, batch=10, **setting)
    expected = backend.moe_gemv(**args)
    args["x"][9, 5] = expected[9] = math.nan
    assert_same_bits(backend.moe_gemv(**args), expected)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_fp8_needs_no_block_scales_and_keeps_nan(backend, dtype):
    args = experts.product(Random(), "fp8", n=20, k=48, dtype=dtype, alpha=(6, 1), gated=True, out_dtype=F32)
    del args["weight_scales"]
    bits(args["weight"])[:, 3, 7] = 0x7F
    (out,) = assert_right(backend, OP, args)
    assert out.isnan().nonzero()[:, 2].unique().tolist() == [3]


@pytest.mark.parametrize("batch", [1, 3])
def test_fp8_weights_meet_all_of_bf16s_range(backend, batch):
    """Neighbouring blocks of x differ by more than fp16 spans, and a huge value meets only zero weights."""
    args = experts.product(Random(), "fp8", k=384, batch=batch, out_dtype=F32)
    args["x"] *= torch.tensor([2.0**-60, 2.0**60, 0]).repeat_interleave(128).to(BF16)
    args["weight_scales"] *= torch.tensor([2.0**60, 2.0**-60, 1])
    args["x"][:, 5], bits(args["weight"])[..., 5] = 2.0**-40, 0
    assert_right(backend, OP, args)


@each_format
def test_a_token_does_not_feel_the_others(backend, setting):
    shape = {"experts": 2, "n": 32, "k": 1056, "batch": 20, "gated": True, "routing_weights": F32}
    args = experts.product(Random(), batch_invariant=True, **shape, **setting)
    expected = backend.moe_gemv(**args)
    for tokens in ([7], [19, 0]):
        chosen = {name: args[name][tokens] for name in ("x", "expert_ids", "routing_weights")}
        assert_same_bits(backend.moe_gemv(**args | chosen), expected[tokens])


@pytest.mark.parametrize("name", ["plain-bf16", "fp8-x", "fp4-one-token-combined", "int4-g32-f16"])
@pytest.mark.parametrize("aligned", [False, True])
def test_tensors_may_be_views(backend, name, aligned):
    args = BY_NAME[f"{OP}-{name}"].args()
    views = {
        key: embedded(value, aligned=aligned or key == "weight")
        for key, value in args.items()
        if isinstance(value, torch.Tensor)
    }
    assert_same_bits(backend.moe_gemv(**args | views), backend.moe_gemv(**args))


@backends.on("emulator", "cuda")
def test_weights_and_scales_are_not_copied(backend):
    args = experts.product(Random(device=backend.device), "int4", experts=64, k=768, zeros=8)
    assert bytes_allocated(backend.device, lambda: backend.moe_gemv(**args)) < args["zeros"].nbytes


@backends.on_kernels
@pytest.mark.parametrize("norm", [None, BF16], ids=str)
def test_x_is_not_copied_for_each_choice(backend, norm):
    args = experts.product(Random(device=backend.device), n=8, k=512, batch=64, top_k=4, norm=norm)
    result, copy = 64 * 4 * 8 * BF16.itemsize, args["x"].nbytes * bool(norm)
    assert bytes_allocated(backend.device, lambda: backend.moe_gemv(**args)) < result + copy + 64 * 4 * 32


def ones(*shape, dtype=F32):
    return torch.ones(shape).to(dtype)


# The case to start from, the argument that is blamed, and the changes.
REFUSALS = {
    "f32-weights": ("odd-sizes", "weight", {"weight": ones(6, 37, 72), "x": ones(3, 72)}),
    "f32-x": ("typical", "x", {"x": ones(4, 256)}),
    "x-of-another-dtype": ("odd-sizes", "x", {"x": ones(3, 72, dtype=F16)}),
    "fp8-x-for-int4": ("typical", "x", {"x": ones(4, 256, dtype=E4M3)}),
    "no-experts": ("odd-sizes", "weight", {"weight": ones(0, 37, 72, dtype=BF16)}),
    "1025-experts": ("odd-sizes", "weight", {"weight": ones(1025, 1, 72, dtype=BF16)}),
    "33-choices": ("odd-sizes", "expert_ids", {"expert_ids": ones(3, 33, dtype=torch.int32)}),
    "no-choices": ("odd-sizes", "expert_ids", {"expert_ids": ones(3, 0, dtype=torch.int32)}),
    "int4-without-scales": ("typical", "weight_scales", {"weight_scales": None}),
    "fp4-without-scales": ("fp4-x", "weight_scales", {"weight_scales": None}),
    "scales-for-bf16": ("odd-sizes", "weight_scales", {"weight_scales": ones(6, 1, 1)}),
    "zeros-for-fp8": ("fp8-x", "zeros", {"zeros": ones(6, 3, 3, dtype=torch.int8)}),
    "group-size-for-fp8": ("fp8-x", "group_size", {"group_size": 128}),
    "fp8-x-without-scales": ("fp8-x", "x_scales", {"x_scales": None}),
    "scales-for-bf16-x": ("odd-sizes", "x_scales", {"x_scales": ones(3, 1)}),
    "odd-gated": ("odd-sizes", "weight", {"gated": True}),
    "bias-of-one-expert": ("odd-sizes", "bias", {"bias": ones(37)}),
    "norm-of-an-fp8-x": ("fp8-x", "norm_weight", {"norm_weight": ones(272)}),
    "f16-block-scales": ("fp8-x", "weight_scales", {"weight_scales": ones(6, 3, 3, dtype=F16)}),
    "x-scales-for-each-choice": ("fp8-x", "x_scales", {"x_scales": ones(3, 2)}),
    "quantize-under-int4": ("typical", "quantize_x", {"quantize_x": "row"}),
    "quantize-an-fp8-x": ("fp8-x", "quantize_x", {"quantize_x": "group"}),
    "quantize-without-its-scale": ("fp8-bf16", "x_scales", {"quantize_x": "tensor"}),
    "limit-without-a-gate": ("typical", "gate_limit", {"gate_limit": 7.0}),
    "odd-combined": ("odd-sizes", "weight", {"routing_weights": ones(3, 2)}),
    "residual-alone": ("fused-typical", "residual", {"routing_weights": None}),
    "negative-first-expert": ("typical", "first_expert", {"first_expert": -1}),
}


@pytest.mark.parametrize(("name", "argument", "changes"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, name, argument, changes):
    assert_refused(backend, OP, BY_NAME[f"{OP}-{name}"].args() | changes, f"{argument} must be")


def layer(random, kind, batch, count=8, hidden=256, intermediate=128, top_k=3, **options):
    """Arguments of `expert_layer`."""

    def stack(n, k):
        args = experts.weights(random, kind, count, n, k, **options)
        alpha = random.uniform((count, 1), 1 / 64, 1 / 32) if kind == "fp4" else None
        return ExpertWeights(*(args.get(name) for name in WEIGHT_PARTS), alpha)

    return {
        "x": random.normal((batch, hidden), BF16),
        "gate_up": stack(2 * intermediate, hidden),
        "down": stack(hidden, intermediate),
        "routing_weights": random.uniform((batch, top_k)),
        "expert_ids": experts.choices(random, batch, top_k, count),
        "residual": random.normal((batch, hidden), BF16),
    }


def assert_is_the_layer(out, x, gate_up, down, routing_weights, expert_ids, residual):
    """Token by token in float64. Three roundings to bf16 cost about 0.003 of a row's norm."""

    def matrix(stack, expert):
        parts = (None if part is None else part[expert] for part in stack[:3])
        values = expert_matrix(*parts, None, torch.float64)
        return values if stack.alpha is None else values * stack.alpha[expert]

    for token, row in enumerate(out):
        expected = residual[token].double()
        for expert, weight in zip(expert_ids[token].tolist(), routing_weights[token], strict=True):
            gate, up = (matrix(gate_up, expert) @ x[token].double()).chunk(2)
            expected += weight * (matrix(down, expert) @ (F.silu(gate) * up))
        assert (row - expected).norm() < 0.006 * expected.norm()


@backends.on("reference", "cuda")
@each_format
@pytest.mark.parametrize("batch", [1, 5])
def test_the_layer_is_right(backend, setting, batch):
    args = layer(Random(), batch=batch, **setting)
    assert_is_the_layer(backend.call(expert_layer, **args), **args)


@backends.on("reference", "cuda")
@pytest.mark.parametrize("batch", [1, 5])
def test_the_shards_of_a_layer_add_up_to_it(backend, batch):
    args = layer(Random(), "fp8", batch)
    out = args["residual"]
    for first in (0, 4):
        shard = {
            name: ExpertWeights(*(part[first:][:4] for part in args[name][:2]))
            for name in ("gate_up", "down")
        }
        out = backend.call(expert_layer, **args | shard | {"residual": out}, first_expert=first)
    assert_is_the_layer(out, **args)


def gpt_oss(sums):
    gate, up = sums[..., ::2].clamp(max=1), sums[..., 1::2].clamp(-1, 1)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


MODELS = {
    "gpt-oss": (gpt_oss, {"activation": "swiglu_oai", "gate_limit": 1.0, "gate_layout": "interleaved"}),
    "gemma": (
        lambda sums: F.gelu(sums[..., :32], approximate="tanh") * sums[..., 32:],
        {"activation": "gelu_tanh"},
    ),
    "nemotron": (lambda sums: F.relu(sums) ** 2, {"activation": "relu2", "gated": False}),
}


@backends.on("reference", "cuda")
@pytest.mark.parametrize(("activation", "options"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("batch", [1, 5, 70])
def test_the_layers_of_other_models(backend, activation, options, batch):
    random, intermediate = Random(), 32 if options.get("gated", True) else 64
    first, second = (
        ExpertWeights(random.normal((4, n, k), BF16) / 8, bias=random.normal((4, n), BF16))
        for n, k in [(64, 128), (128, intermediate)]
    )
    x, gain = random.normal((batch, 128), BF16), random.uniform((128,), dtype=BF16)
    weights, ids = random.uniform((batch, 2)), experts.choices(random, batch, 2, 4)
    out = backend.call(
        expert_layer, x, first, second, weights, ids, norm_weight=gain, norm_eps=0.5, **options
    )

    def linear(stack, rows):
        return (stack.weight[ids].double() @ rows.double()[..., None])[..., 0] + stack.bias[ids]

    hidden = activation(linear(first, reference.rmsnorm(x, gain, 0.5)[:, None]))
    expected = (weights[..., None] * linear(second, hidden)).sum(dim=1)
    assert ((out - expected).norm(dim=1) < 0.006 * expected.norm(dim=1)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("scheme", ["group", "tensor"])
def test_both_products_of_a_layer_may_quantise(scheme):
    args = Copier("cuda")(layer(Random(), "fp8", 5))
    x, gate_up, down, weights, ids, residual = args.values()
    scales = torch.tensor([[0.02], [0.3]], device="cuda").unbind() if scheme == "tensor" else (None, None)
    options = {"quantize_x": scheme, "batch_invariant": True}
    product = partial(decodeops.moe_gemv, expert_ids=ids, **options)
    hidden = product(gate_up.weight, x, weight_scales=gate_up.weight_scales, x_scales=scales[0], gated=True)
    expected = product(
        down.weight,
        hidden,
        weight_scales=down.weight_scales,
        x_scales=scales[1],
        routing_weights=weights,
        residual=residual,
    )
    assert_same_bits(expert_layer(**args, x_scales=scales, **options), expected)


@pytest.mark.parametrize("scales", [{}, {"x_scales": [ones(1)]}, {"x_scales": [ones(1), None]}])
def test_a_layer_needs_both_static_scales(scales):
    with pytest.raises((ValueError, RuntimeError), match="x_scales must"):
        expert_layer(**layer(Random(), "fp8", 3), quantize_x="tensor", **scales)


@backends.on("reference", "cuda")
def test_the_layer_compiles_once_for_any_batch(backend):
    compiled = torch.compile(expert_layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in ((5, "default"), (9, "fail_on_recompile")):
        args = Copier(backend.device)(layer(Random(), "int4", batch))
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(**args), expert_layer(**args))


@pytest.mark.cuda
@each_format
@pytest.mark.parametrize("batch", [1, 16])
def test_a_graph_of_layers_follows_the_router(setting, batch):
    """Each layer routes on the result of the one before, so an id that is read too early would show."""
    random = Random(device="cuda")
    args = layer(random, batch=batch, count=32, hidden=2048, intermediate=768, **setting)
    x, stacks, gain = args["x"], (args["gate_up"], args["down"]), torch.ones(2048, device="cuda")

    def step(between):
        rows = x
        for _ in range(4):
            weights, ids = decodeops.moe_route(rows[:, :32], 8)
            between()
            rows = decodeops.rmsnorm(expert_layer(rows, *stacks, weights, ids), gain)
        return rows

    graph, out = capture(lambda: step(lambda: None))
    for _ in range(3):
        x.copy_(random.normal(x.shape))
        graph.replay()
        assert out.isfinite().all()
        assert_same_bits(out, step(torch.cuda.synchronize))


@pytest.mark.parametrize("part", [(slice(4),), (slice(None), slice(128))], ids=["experts", "rows"])
def test_a_layer_whose_halves_disagree_is_refused(part):
    args = layer(Random(), "plain", 3)
    args["down"] = ExpertWeights(args["down"].weight[part])
    with pytest.raises(ValueError, match=r"down must begin with \[E, hidden\] = \[8, 256\]"):
        expert_layer(**args)


def test_a_layer_of_bare_tensors_is_refused():
    args = layer(Random(), "plain", 3)
    with pytest.raises(TypeError, match="down must be an ExpertWeights, got Tensor"):
        expert_layer(**args | {"down": args["down"].weight})


@pytest.mark.parametrize(
    "quantize", [partial(formats.quantize_int4, symmetric=False), formats.quantize_nvfp4]
)
def test_a_packed_matrix_is_viewed_as_experts(quantize):
    random, ids = Random(), torch.tensor([[2, 0]])
    packed, x = quantize(random.normal((3 * 16, 128))), random.normal((1, 128), BF16)
    bias = random.normal((3, 16))
    experts = ExpertWeights.from_packed(packed, 3, bias)._asdict()
    out = decodeops.moe_gemv(x=x, expert_ids=ids, out_dtype=torch.float32, **experts)
    torch.testing.assert_close(
        out, dequantize(packed).view(3, 16, 128)[ids] @ x[0].float() + bias[ids], rtol=1e-4, atol=1e-4
    )
    with pytest.raises(ValueError, match=r"5 \* N rows"):
        ExpertWeights.from_packed(packed, 5)
