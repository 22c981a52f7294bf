"""Cases of moe_gemv, chosen to meet every format and the edges of its tiles and its schedule."""

import itertools
import math
from functools import partial

import torch

from cases import gemv, scaled
from cases.case import Case
from support.tensors import BF16, E4M3, E8M0, F16, F32, short_name

# A name for each decoder, and what selects it.
FORMATS = {
    "plain": {"kind": "plain"},
    "fp8": {"kind": "fp8"},
    "int4": {"kind": "int4"},
    "int4-zeros": {"kind": "int4", "zeros": 8},
    "int4-g32": {"kind": "int4", "zeros": 8, "group": 32},
    "fp4": {"kind": "fp4"},
    "mxfp4": {"kind": "mxfp4"},
}


def _fp8(random, shape):
    """Every e4m3 code but the two NaNs."""
    codes = random.integers(shape, 0, 0x7F, torch.uint8) | random.integers(shape, 0, 2, torch.uint8) << 7
    return codes.view(E4M3)


def weights(random, kind, experts, n, k, dtype=BF16, scale_dtype=None, **options):
    """The arguments that make up the experts' weights."""
    if kind == "fp8":
        blocks = (experts, math.ceil(n / 128), math.ceil(k / 128))
        weight = _fp8(random, (experts, n, k))
        return {"weight": weight, "weight_scales": (random.normal(blocks) / 2**12).to(scale_dtype or F32)}
    if kind == "int4":
        options["scale_dtype"] = scale_dtype
    mxfp4 = partial(gemv.fp4, mx=scale_dtype or torch.uint8)
    make = {"plain": gemv.plain, "int4": gemv.int4, "fp4": gemv.fp4, "mxfp4": mxfp4}[kind]
    args = make(random, n=experts * n, k=k, dtype=dtype, **options)
    del args["x"]
    return {
        "weight_scales" if name == "scales" else name: (
            value.view(experts, n, value.shape[-1]) if isinstance(value, torch.Tensor) else value
        )
        for name, value in args.items()
    }


def choices(random, tokens, top_k, experts, crowded=0):
    """Distinct experts for each token. The first `crowded` tokens all choose expert 1."""
    scores = random.uniform((tokens, experts))
    scores[:crowded, min(1, experts - 1)] = 2
    return scores.topk(top_k).indices.int()


def product(
    random,
    kind="plain",
    experts=6,
    n=40,
    k=512,
    batch=3,
    top_k=2,
    dtype=BF16,
    x_for_each=False,
    quantized_x=False,
    x_scaling="group",
    x_scale_dtype=F32,
    all_experts=None,
    crowded=0,
    alpha=None,
    input_scales=False,
    bias=None,
    norm=None,
    routing_weights=None,
    residual=False,
    zeros=None,
    group=None,
    scale_dtype=None,
    **options,
):
    """Arguments of `moe_gemv`. `alpha` is a shape, `zeros` a bound, and other tensors are given as dtypes."""
    int4 = {"zeros": zeros, "group": group or 128} if kind == "int4" else {}
    args = weights(random, kind, experts, n, k, dtype, scale_dtype, **int4)
    rows = (batch, top_k) if x_for_each else (batch,)
    if not quantized_x:
        args["x"] = random.normal((*rows, k), dtype)
    elif kind == "fp8":
        args |= scaled.scaled_x(random, rows, k, E4M3, x_scaling, x_scale_dtype)
    else:
        packed = gemv.fp4(random, n=1, k=k, batch=rows, dtype=gemv.FP4)
        args["x"], args["x_scales"] = packed["x"], packed["x_scales"]
    args["expert_ids"] = choices(random, batch, top_k, all_experts or experts, crowded)
    if alpha is not None:
        args["alpha"] = random.uniform(alpha, -0.3, 0.3)
    if input_scales:
        args["input_scales"] = random.uniform((experts,), 0.5, 2)
    if bias:
        args["bias"] = random.normal((experts, n), bias)
    if norm:
        args |= {"norm_weight": random.uniform((k,), -1, 1, norm), "norm_eps": 1e-3}
    if options.get("quantize_x") == "tensor":
        args["x_scales"] = scaled.static_scale(random, E4M3, x_scale_dtype)
    if routing_weights:
        args["routing_weights"] = random.uniform((batch, top_k), -1, 1, routing_weights)
    if residual:
        outputs = n // 2 if options.get("gated") else n
        args["residual"] = random.normal((batch, outputs), options.get("out_dtype", dtype))
    return args | options


def _case(name, **parameters):
    return Case("moe_gemv", name, product, **parameters)


def _cases_of_each_format():
    for name, setting in FORMATS.items():
        for dtype in (F16, BF16):
            # One expert has more than 8 tokens, and K ends within a k-tile.
            shape = {"experts": 3, "n": 32, "k": 416, "batch": 10, "crowded": 9, "gated": dtype == F16}
            yield _case(f"{name}-{short_name(dtype)}", dtype=dtype, sanitize=True, **shape, **setting)
        yield _case(f"{name}-split-k", experts=2, n=32, k=2336, batch=2, top_k=1, gated=True, **setting)
        one_token = {"batch": 1, "top_k": 3, "x_for_each": True, "routing_weights": F32, "residual": True}
        yield _case(f"{name}-one-token-combined", n=24, sanitize=True, **one_token, **setting)
        one_token = {"experts": 2, "batch": 1, "dtype": F16, "gated": True, "out_dtype": F32}
        yield _case(f"{name}-one-token-split-k", n=32, k=1184, sanitize=True, **one_token, **setting)
        # One expert has more than 64 tokens.
        crowd = {"experts": 2, "n": 16, "k": 800, "batch": 70, "top_k": 1, "crowded": 67}
        yield _case(f"{name}-crowded", batch_invariant=True, sanitize=True, **crowd, **setting)
        # Sorted by expert, with several tiles for one, and some choices that are not here.
        many = {"experts": 4, "all_experts": 6, "first_expert": 1, "batch": 90, "crowded": 80, "k": 416}
        yield _case(
            f"{name}-sorted-gated", n=352, gated=True, alpha=(4, 352), sanitize=True, **many, **setting
        )
        combined = {"x_for_each": True, "routing_weights": F32, "residual": True, "input_scales": True}
        # The last wave's tiles are split along K, unless it starts amid an expert with several.
        for count, crowded in ((3, 0), (14, 0), (3, 70)):
            waves = {"experts": count, "n": 32, "k": 1056, "batch": 70, "top_k": 1, "crowded": crowded}
            yield _case(f"{name}-last-wave-{count}-{crowded}", sanitize=count == 14, **waves, **setting)
        yield _case(f"{name}-sorted-combined", n=200, dtype=F16, **many, **combined, **setting)


# One token, few and many, of which some choose experts that are not here.
_SIZES = {
    name: {"experts": 3, "all_experts": 4, "k": 160, "batch": batch, "crowded": batch}
    for name, batch in {"one": 1, "few": 5, "many": 70}.items()
}


def _cases_of_fusions():
    for (name, setting), (size, shape) in itertools.product(FORMATS.items(), _SIZES.items()):
        stacked = {
            "n": 144 if name == "fp8" else 150,
            "gated": True,
            "activation": "gelu_tanh",
            "bias": BF16,
            "norm": BF16,
        }
        yield _case(f"{name}-{size}-norm-bias-stacked", sanitize=True, **stacked, **shape, **setting)
        combined = {"x_for_each": True, "routing_weights": F32, "residual": True, "bias": F32}
        yield _case(f"{name}-{size}-bias-combined", dtype=F16, **combined, **shape, **setting)
    settings = itertools.cycle(list(FORMATS.values())[1:])
    for (size, shape), (name, options) in itertools.product(_SIZES.items(), gemv.ACTIVATIONS.items()):
        scales = {"alpha": (3, 48), "input_scales": True, "bias": F16, "out_dtype": F32}
        yield _case(f"{name}-{size}", n=48, **scales, **options, **shape, **next(settings))
    for size, shape in _SIZES.items():
        options = {"x_for_each": True, "norm": F32, "activation": "relu2", "routing_weights": BF16}
        yield _case(f"{size}-norm-for-each", **options, **shape)


def _cases_of_fp8():
    for size, shape in _SIZES.items():
        common = shape | {"kind": "fp8", "out_dtype": F32}
        for dtype in (BF16, E8M0):
            name, dtypes = short_name(dtype), {"scale_dtype": dtype, "x_scale_dtype": dtype}
            yield _case(f"fp8-{size}-{name}-scales", n=150, quantized_x=True, **dtypes, **common)
        for layout, n in (("interleaved", 410), ("stacked", 400)):
            gate = {"n": n, "gated": True, "gate_layout": layout}
            yield _case(f"fp8-{size}-{layout}-blocks", quantized_x=True, sanitize=True, **gate, **common)
        for scaling, for_each in itertools.product(("tensor", "row", "flat"), (False, True)):
            name = f"fp8-{size}-x-by-{scaling}" + "-for-each" * for_each
            yield _case(name, quantized_x=True, x_scaling=scaling, x_for_each=for_each, **common)
    for scheme in scaled.QUANTIZATIONS:
        name, common = f"fp8-quantize-{scheme}", {"kind": "fp8", "quantize_x": scheme, "out_dtype": F32}
        up, down = {"gated": True, "norm": BF16}, {"x_for_each": True, "routing_weights": F32}
        crowd = {"experts": 2, "all_experts": 3, "k": 144, "batch": 200, "sanitize": True}
        yield _case(f"{name}-few", **up, **_SIZES["few"], **common)
        yield _case(f"{name}-one-invariant", batch_invariant=True, **down, **_SIZES["one"], **common)
        yield _case(f"{name}-many-up", **up, **crowd, **common)
        yield _case(f"{name}-many-down", input_scales=True, **down, **crowd, **common)
        layer = {"experts": 8, "n": 1536, "k": 2048, "batch": 1000, "large": True}
        yield _case(f"{name}-prefill-up", **up, **layer, **common)
        yield _case(f"{name}-prefill-down", **down, **layer, **common)


def _real_layers():
    """Qwen3-30B-A3B's matrices, and DeepSeek-V3's in one of eight shards, with fewer experts."""
    layers = {"qwen3": (128, 2048, 768, 8), "deepseek": (33, 7168, 256, 9)}
    for layer, (experts, hidden, intermediate, top_k) in layers.items():
        for name, setting in FORMATS.items():
            for batch in (1, 4, 64, 300):
                common = {"experts": experts, "batch": batch, "top_k": top_k, "crowded": 40, "large": True}
                up = {"n": 2 * intermediate, "k": hidden, "gated": True}
                down = {"n": hidden, "k": intermediate, "x_for_each": True, "routing_weights": F32}
                yield _case(f"{layer}-{name}-t{batch}-up", **common, **up, **setting)
                yield _case(
                    f"{layer}-{name}-t{batch}-down", constant_experts=True, **common, **down, **setting
                )


_SCALED = {"x_for_each": True, "batch": 4, "k": 256, "alpha": (6, 40), "input_scales": True}
_SHARD = {"experts": 3, "all_experts": 8, "first_expert": 2, "top_k": 4}
_COMBINED = {"x_for_each": True, "routing_weights": BF16, "residual": True}
_PASSES = {"experts": 2, "all_experts": 12, "n": 8, "k": 32, "batch": gemv.PASS_ROWS + 5}
_GPT_OSS = {"n": 5760, "k": 2880, "bias": BF16, **gemv.ACTIVATIONS["swiglu_oai"]}

CASES = [
    _case("typical", kind="int4", zeros=8, bias=F32, norm=BF16, **_SCALED),
    _case("fused-typical", kind="fp4", quantized_x=True, bias=BF16, sanitize=True, **_SCALED | _COMBINED),
    _case("empty", batch=0),
    _case("empty-combined", batch=0, **_COMBINED),
    _case("no-outputs", n=0, gated=True),
    *_cases_of_each_format(),
    *_cases_of_fusions(),
    *_cases_of_fp8(),
    _case("fp8-x", kind="fp8", quantized_x=True, n=300, k=272, input_scales=True, sanitize=True),
    _case("fp8-x-for-each", kind="fp8", quantized_x=True, x_for_each=True, out_dtype=F16),
    _case("fp8-ups-start-within-a-block", kind="fp8", experts=2, n=288, k=144, gated=True),
    _case("fp4-x", kind="fp4", quantized_x=True, alpha=(6, 1), out_dtype=F32),
    _case("mxfp4-e8m0", kind="mxfp4", scale_dtype=E8M0, k=96),
    _case("odd-sizes", n=37, k=72, out_dtype=F32),
    _case("odd-gated", n=74, k=8, gated=True, alpha=(74,)),
    _case("int4-g96-f32-scales", kind="int4", group=96, k=1120, zeros=128, scale_dtype=F32),
    _case("int4-one-group", kind="int4", group=800, k=800, n=17, scale_dtype=F16),
    _case("int4-many-windows", kind="int4", group=32, experts=2, n=20, k=2080, batch_invariant=True),
    _case("many-rounds", kind="int4", experts=5, n=2100, k=32, batch=9, crowded=9),
    _case(
        "many-rounds-of-slabs",
        kind="fp4",
        experts=1,
        n=3200,
        k=288,
        batch=60,
        top_k=1,
        batch_invariant=True,
        large=True,
    ),
    _case("1024-experts", experts=1024, n=8, k=8, batch=2, top_k=32),
    _case("one-token", batch=1, top_k=5, gated=True, kind="int4", alpha=(6, 40), sanitize=True),
    _case("one-token-long-k", batch=1, top_k=6, n=8, k=4104, out_dtype=F32, **_COMBINED),
    _case("one-token-nine-choices", batch=1, top_k=9, experts=9, all_experts=12, k=64, **_COMBINED),
    _case("one-token-17-choices", batch=1, top_k=17, experts=17, all_experts=20, n=8, k=64, **_COMBINED),
    _case("one-token-vast-k", batch=1, top_k=4, experts=4, n=8, k=30000, out_dtype=F32, **_COMBINED),
    _case("few-pairs", experts=20, all_experts=24, batch=5, crowded=3, kind="int4", sanitize=True),
    _case("one-token-gated-combined", batch=1, n=48, gated=True, **_COMBINED),
    _case("shard", batch=5, sanitize=True, **_SHARD),
    _case("shard-combined", batch=5, kind="fp8", constant_experts=True, sanitize=True, **_SHARD, **_COMBINED),
    _case("shard-one-token", batch=1, kind="fp4", **_SHARD),
    _case("shard-one-token-combined", batch=1, kind="int4", constant_experts=True, **_SHARD, **_COMBINED),
    _case("shard-out-of-use", experts=2, first_expert=100),
    _case("two-grid-rows", experts=2, all_experts=64, n=8, k=8, batch=1400, top_k=3, batch_invariant=True),
    _case("sorted-1024-experts", experts=1024, n=8, k=8, batch=300, top_k=32, large=True),
    _case("sorted-300-experts", experts=300, n=2, k=8, batch=130, top_k=20, gated=True),
    _case("rounded-int4", kind="int4", experts=3, k=416, batch=150, crowded=140, gated=True, sanitize=True),
    _case("rounded-int4-zeros", kind="int4", experts=3, batch=99, group=64, zeros=8, dtype=F16, **_COMBINED),
    _case("sorted-out-of-use", experts=2, first_expert=100, batch=40),
    _case("sorted-odd-sizes", n=37, k=72, batch=40, out_dtype=F32),
    _case("several-passes", kind="fp8", quantize_x="row", out_dtype=F32, **_PASSES),
    _case("several-passes-combined", kind="fp4", quantized_x=True, **_PASSES, **_COMBINED),
    _case("a-million-choices", experts=4, n=8, k=8, batch=2**19 + 3, top_k=3, large=True),
    *(
        _case(f"gpt-oss-t{batch}-up", kind="mxfp4", experts=32, batch=batch, top_k=4, large=True, **_GPT_OSS)
        for batch in (1, 16, 300)
    ),
    _case("prefill", kind="fp8", experts=16, n=1536, k=2048, batch=3000, top_k=4, gated=True, large=True),
    *_real_layers(),
]
