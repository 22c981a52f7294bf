"""Cases of `scaled_gemv`, and of `gemv_int4` under an INT8 x."""

import math
from functools import partial
from itertools import cycle, product

import torch

from cases import gemv
from cases.case import Case
from decodeops.reference.gemv import result_dtype
from support.tensors import BF16, E4M3, E5M2, E8M0, F16, F32, FLOATS, short_name

I8 = torch.int8
BYTES = (E4M3, E5M2, I8)
BLOCK = 128
# What shares a scale in the weight, and in x.
SCALINGS = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("block", "group")}
SCALE_DTYPES = (F32, BF16, E8M0)
QUANTIZATIONS = ("tensor", "row", "group", "group_e8m0")
X_GATES = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai")


def name_of(dtype):
    return "int8" if dtype == I8 else short_name(dtype)


def codes(random, shape, dtype):
    """Every finite code, and the factor that brings them to about 1."""
    raw = random.integers(shape, 0, 256, torch.uint8)
    if dtype == I8:
        return raw.view(I8), 1 / 128
    finite = raw.view(dtype).float().isfinite()
    return (raw * finite).view(dtype), 4 / torch.finfo(dtype).max


def scales(random, shape, size, dtype=F32):
    """E8M0 drops their signs."""
    signs = 2 * random.integers(shape, 0, 2) - 1
    return (signs * size * random.uniform(shape, -2, 0).exp2()).to(dtype)


def static_scale(random, code, dtype=F32):
    """For `quantize_x="tensor"`. The largest of normal values saturate under it."""
    return random.uniform((1,), 4, 8).div(127 if code == I8 else 448).to(dtype)


def scaled_x(random, outer, k, dtype, scaling, scale_dtype=F32):
    shape = {
        "tensor": (),
        "one": (1,),
        "matrix": (*outer[:1], 1, 1),
        "row": (*outer, 1),
        "flat": outer,
        "group": (*outer, math.ceil(k / BLOCK)),
    }[scaling]
    x, size = codes(random, (*outer, k), dtype)
    return {"x": x, "x_scales": scales(random, shape, size, scale_dtype)}


def scaled(
    random,
    n=40,
    k=512,
    batch=1,
    matrices=None,
    dtype=E4M3,
    x_dtype=None,
    scaling=("row", "row"),
    scale_dtypes=(F32, F32),
    bias=None,
    bias_shape=None,
    **options,
):
    """Arguments of `scaled_gemv`. `matrices` is L, `bias` a dtype, and each pair (weight, x)."""
    stack = () if matrices is None else (matrices,)
    outer = (*stack, *gemv.outer_shape(batch))
    shape = {
        "tensor": (),
        "one": (1,),
        "matrix": (*stack, 1, 1),
        "row": (*stack, n, 1),
        "flat": (n,),
        "block": (*stack, math.ceil(n / BLOCK), math.ceil(k / BLOCK)),
    }[scaling[0]]
    weight, size = codes(random, (*stack, n, k), dtype)
    args = {"weight": weight, "weight_scales": scales(random, shape, size / 4, scale_dtypes[0])}
    if x_dtype in FLOATS:
        args["x"] = random.normal((*outer, 2 * k if options.get("x_gate") else k), x_dtype)
        if options.get("quantize_x") == "tensor":
            args["x_scales"] = static_scale(random, dtype, scale_dtypes[1])
    else:
        args |= scaled_x(random, outer, k, x_dtype or dtype, scaling[1], scale_dtypes[1])
    if bias:
        args["bias"] = random.normal(bias_shape or (n,), bias)
    return args | options


def w4a8(random, k=512, batch=1, scaling="row", **parameters):
    """Arguments of `gemv_int4`."""
    args = gemv.int4(random, k=k, batch=0, **parameters)
    return args | scaled_x(random, gemv.outer_shape(batch), k, I8, scaling)


def fused(random, make=scaled, gated=True, has_norm=True, **parameters):
    """With every fusion that x allows."""
    args = make(random, **parameters)
    x = args["x"]
    if has_norm and x.dtype in FLOATS and not args.get("x_gate"):
        args |= {"norm_weight": random.uniform(x.shape[-1:], -1, 1, x.dtype), "norm_eps": 1e-3}
    shape = (*x.shape[:-1], len(args["weight"]) // (2 if gated else 1))
    return args | {"gated": gated, "residual": random.normal(shape, result_dtype(x, args.get("out_dtype")))}


def case(name, make=scaled, **parameters):
    return Case("scaled_gemv", name, make, **{"out_dtype": F32} | parameters)


def scaled_cases():
    block = SCALINGS["block"]
    for (dtype, x_dtype), rows in product([(E4M3, E4M3), (I8, I8), (E4M3, BF16), (I8, F16)], (1, 9, 17, 35)):
        name, types = f"{name_of(dtype)}-{name_of(x_dtype)}-m{rows}", {"dtype": dtype, "x_dtype": x_dtype}
        yield case(f"{name}-block", n=150, k=400, batch=rows, scaling=block, sanitize=True, **types)
        yield case(f"{name}-row", k=272, batch=rows, bias=F16, **types)
    for dtype, x_dtype, rows in product(BYTES, (*BYTES, *FLOATS), (2, 33)):
        name = f"{name_of(dtype)}-{name_of(x_dtype)}-m{rows}"
        yield case(name, n=20, k=272, batch=rows, dtype=dtype, x_dtype=x_dtype, scaling=block)
    rows = cycle((1, 3, 16, 8, 20))
    for of_weight, of_x in product(("tensor", "one", "matrix", "row", "flat", "block"), repeat=2):
        scaling = of_weight, of_x.replace("block", "group")
        shape = {"n": 132, "k": 144, "batch": next(rows), "matrices": 2, "dtype": I8}
        yield case("stack-{}-{}".format(*scaling), scaling=scaling, **shape)
    for dtype, (n, k) in product(
        (E4M3, I8), [(1, 16), (15, 112), (17, 128), (129, 144), (1700, 32), (7, 2064)]
    ):
        yield case(f"{name_of(dtype)}-n{n}-k{k}", n=n, k=k, batch=next(rows), dtype=dtype, scaling=block)
    for out_dtype, batch in product((None, F16), (2, 20)):
        name = f"m{batch}-to-{short_name(out_dtype or BF16)}"
        yield case(name, k=144, batch=batch, out_dtype=out_dtype, bias=BF16, scaling=("flat", "flat"))
    for x_dtype in (E4M3, BF16):
        common = {"x_dtype": x_dtype, "scaling": block, "sanitize": True}
        yield case(f"{name_of(x_dtype)}-long-k", n=20, k=gemv.LONG_K, batch=16, **common)
        for rows in (1, 12, 34):
            yield case(f"fused-{name_of(x_dtype)}-m{rows}", fused, n=150, k=144, batch=rows, **common)
    for dtype, rows in product((E4M3, I8), (5, 32)):
        common = {"dtype": dtype, "batch": rows, "scaling": block, "sanitize": True}
        yield case(f"{name_of(dtype)}-m{rows}-split-k", n=18, k=gemv.LONG_K + 16, out_dtype=BF16, **common)
        yield case(f"{name_of(dtype)}-m{rows}-teams", n=700, k=256, out_dtype=F16, **common)
    yield case("tall-panels", n=6000, k=144, dtype=I8, scaling=block)
    yield case("wide-long-k", n=5, k=33 * 8 * BLOCK + 16, scaling=block, batch_invariant=True)
    yield case("stack-bias", matrices=3, k=144, batch=2, bias=BF16, bias_shape=(3, 40))
    yield case("stack-of-none", matrices=0)
    yield case("no-outputs", n=0)
    yield case("no-blocks", n=0, scaling=block)
    yield case("constant-weights", n=200, k=1024, constant_weights=True, scaling=block, sanitize=True)
    for name, scaling in SCALINGS.items():
        yield case(f"vector-{name}", batch=(), scaling=scaling)
        yield case(f"3d-x-{name}", batch=(2, 3), scaling=scaling)
        for dtype in (E4M3, I8):
            many = {"n": 48, "k": 144, "dtype": dtype, "scaling": scaling, "sanitize": name != "tensor"}
            yield case(f"{name_of(dtype)}-many-rows-{name}", batch=(7, 37), out_dtype=None, bias=BF16, **many)
    for x_dtype in (BF16, E5M2):
        passes = {"n": 4, "k": 144, "batch": gemv.PASS_ROWS + 5, "x_dtype": x_dtype, "scaling": block}
        yield case(f"fused-{name_of(x_dtype)}-passes", fused, **passes)
    yield case("e5m2-cublas", n=24, k=144, batch=769, dtype=E5M2, scaling=block, out_dtype=None)
    for dtype, x_dtype, name in [
        (E4M3, E4M3, "block"),
        (E4M3, E4M3, "row"),
        (I8, I8, "row"),
        (E4M3, BF16, "block"),
    ]:
        kind = {"dtype": dtype, "x_dtype": x_dtype, "scaling": SCALINGS[name], "out_dtype": None}
        yield from gemv.width_cases(case, f"{name_of(dtype)}-{name_of(x_dtype)}-{name}", **kind)
    yield case("many-rows-odd-n", n=17, k=32, batch=70)
    yield case("bf16-many-rows", n=150, k=144, batch=769, x_dtype=BF16, scaling=block, out_dtype=None)
    everything = {"n": 136, "k": 272, "matrices": 2, "scaling": block, "bias": F16, "bias_shape": (2, 136)}
    yield case("typical", batch=4, **everything)
    yield case("empty", batch=0, **everything)
    yield case("fused-typical", fused, k=272, batch=4, x_dtype=BF16, bias=BF16, out_dtype=None)

    matrices = [(4864, 896), (4096, 14336), (28672, 4096), (2112, 7168)]
    kinds = {
        "e4m3-row": {},
        "e4m3-block": {"scaling": block},
        "int8-row": {"dtype": I8},
        "bf16": {"x_dtype": BF16},
    }
    for (name, kind), (n, k), batch in product(kinds.items(), matrices, (1, 16, 32, 64)):
        yield case(f"{name}-{n}x{k}-m{batch}", n=n, k=k, batch=batch, large=True, **kind)
    for (name, kind), batch in product(kinds.items(), (65, 256, 2500)):
        yield case(f"{name}-m{batch}", n=2112, k=7168, batch=batch, out_dtype=None, large=True, **kind)
    yield case("latent-heads", n=512, k=128, matrices=128, batch=16, scaling=SCALINGS["tensor"], large=True)


def epilogue_and_scale_cases():
    block, kinds = SCALINGS["block"], cycle([(E4M3, E4M3), (I8, I8), (E4M3, BF16), (E5M2, F16)])
    for rows, (name, options) in product((3, 20), gemv.ACTIVATIONS.items()):
        dtype, x_dtype = next(kinds)
        shape = {"n": 70, "k": 144, "batch": rows, "dtype": dtype, "x_dtype": x_dtype, "bias": F32}
        yield case(f"{name}-m{rows}", **shape, **options)
    # The ups start within the only block of scales, within the first, at the second, and within the second.
    for n, rows, x_dtype in product((126, 144, 256, 400), (2, 20), (E4M3, BF16)):
        shape = {"n": n, "k": 272, "batch": rows, "x_dtype": x_dtype, "scaling": block, "sanitize": n == 400}
        yield case(f"stacked-blocks-n{n}-{name_of(x_dtype)}-m{rows}", fused, gate_layout="stacked", **shape)
    for dtype, rows, (name, scaling) in product((BF16, E8M0), (2, 20), SCALINGS.items()):
        shape = {"n": 150, "k": 272, "batch": rows, "scaling": scaling, "sanitize": name == "block"}
        yield case(f"{short_name(dtype)}-scales-{name}-m{rows}", scale_dtypes=(dtype, dtype), **shape)
    for dtype in (BF16, E8M0):
        common = {"k": 144, "scaling": block, "out_dtype": None}
        name, dtypes = f"{short_name(dtype)}-scales", (dtype, F32)
        yield case(f"{name}-stack", n=132, matrices=2, batch=3, scale_dtypes=dtypes, **common)
        yield case(f"{name}-many-rows", n=24, batch=769, x_dtype=BF16, scale_dtypes=dtypes, **common)
        yield case(f"{name}-of-x-cublas", n=24, batch=769, dtype=E5M2, scale_dtypes=dtypes[::-1], **common)


def prologue_cases():
    block, x_dtypes = SCALINGS["block"], cycle(FLOATS)
    for gate, rows in product(X_GATES, (2, 20)):
        shape = {"k": 144, "batch": rows, "x_dtype": next(x_dtypes), "sanitize": gate == "silu"}
        yield case(f"x-gate-{gate}-m{rows}", x_gate=gate, **shape)
    for scheme, dtype in product(QUANTIZATIONS, (E4M3, I8)):
        name = f"{name_of(dtype)}-quantize-{scheme}"
        common = {"k": 272, "dtype": dtype, "quantize_x": scheme, "x_dtype": BF16}
        common["scaling"] = block if scheme.startswith("group") else SCALINGS["row"]
        yield case(f"{name}-m2", batch=2, **common)
        yield case(f"{name}-m2-invariant", batch=2, batch_invariant=True, **common | {"x_dtype": F32})
        yield case(f"{name}-m130", batch=130, bias=BF16, sanitize=True, **common | {"x_dtype": F16})
        yield case(f"{name}-m130-norm", fused, batch=130, sanitize=dtype == E4M3, **common)
        yield case(f"{name}-m130-x-gate", batch=(2, 65), x_gate="silu", sanitize=dtype == I8, **common)
        for batch in (64, 256, 2500):
            shape = {"n": 2112, "k": 7168, "batch": batch, "out_dtype": None, "large": True}
            yield case(f"{name}-2112x7168-m{batch}-norm", fused, **common | shape)
        yield case(f"{name}-4096x14336-x-gate", x_gate="silu", **common | shape | {"n": 4096, "k": 14336})
    common = {"x_dtype": BF16, "quantize_x": "row", "scaling": block}
    yield case("quantize-long-k", fused, n=6, k=4 * gemv.LONG_K + 16, batch=3, batch_invariant=True, **common)
    yield case("quantize-passes", n=4, k=16, batch=gemv.PASS_ROWS + 5, x_gate="gelu", **common)
    yield case("quantize-stack", n=20, k=144, matrices=2, batch=130, x_gate="silu", **common)
    yield case("quantize-vector", batch=(), batch_invariant=True, **common)
    yield case("quantize-empty", batch=0, x_gate="silu", **common)
    static = {"quantize_x": "tensor", "scale_dtypes": (F32, BF16), "out_dtype": None}
    yield case("quantize-bf16-scale-many-rows", n=24, k=144, batch=769, **common | static)


def w4a8_cases():
    def case(name, make=w4a8, **parameters):
        return Case("gemv_int4", f"int8-{name}", make, **{"out_dtype": F32} | parameters)

    for rows, (group, zeros) in product((1, 9, 17, 70), gemv.INT4_VARIANTS):
        name = f"m{rows}-g{group}" + "-zeros" * bool(zeros)
        yield case(name, k=640, batch=rows, group=group, zeros=zeros, bias=F16, sanitize=zeros is None)
    for rows in (3, 16, 20):
        yield case(f"m{rows}-any-zeros", batch=rows, zeros=128, scale_dtype=F32)
        yield case(
            f"m{rows}-per-channel", k=416, group=416, batch=rows, zeros=8, scale_dtype=F16, out_dtype=F16
        )
        yield case(f"m{rows}-perm", k=288, batch=rows, perm=torch.int64, scaling="flat", out_dtype=None)
        yield Case("gemv_int4", f"int8-m{rows}-fused", partial(fused, make=w4a8), k=288, batch=rows)
    for rows in (3, 20):
        yield case(f"m{rows}-stacked", n=70, k=288, batch=rows, zeros=8, **gemv.ACTIVATIONS["gelu-stacked"])
    yield case("long-k", n=20, k=gemv.LONG_K, batch=16, group=256, zeros=8, sanitize=True)
    yield case("vector", batch=(), scaling="tensor")
    yield case("many-rows", k=160, batch=gemv.CUBLAS_ROWS, zeros=8, out_dtype=None)
    yield case("several-passes", n=3, k=32, batch=gemv.PASS_ROWS + 5, batch_invariant=True, large=True)
    yield case("constant-weights", n=200, k=1024, zeros=8, constant_weights=True)
    yield case("typical", k=288, batch=4, zeros=8, bias=BF16)
    yield case("empty", batch=0)
    for (n, k), batch in product([(4864, 896), (4096, 14336), (28672, 4096)], (1, 16, 64)):
        yield case(f"{n}x{k}-m{batch}", n=n, k=k, batch=batch, zeros=8, scale_dtype=F32, large=True)


def layer_cases():
    """At these sizes an H200 slices, splits, swaps and shares tiles, each under several epilogues."""
    makers = {
        "fp8-block": ("scaled_gemv", partial(scaled, scaling=SCALINGS["block"])),
        "fp8-row": ("scaled_gemv", scaled),
        "int4": ("gemv_int4", gemv.int4),
        "int4-zeros": ("gemv_int4", partial(gemv.int4, zeros=8)),
    }
    gates = [{"gated": False}, {"gate_layout": "stacked"}, {}, gemv.ACTIVATIONS["gelu_tanh-interleaved"]]
    sizes = list(product([(6144, 4096), (3584, 3584), (1280, 8192)], (30, 61, 125, 250)))
    for (name, (op, make)), (turn, ((n, k), batch)) in product(makers.items(), enumerate(sizes)):
        shape = {"n": n, "k": k, "batch": batch, "bias": BF16, "has_norm": False, "sanitize": n == 1280}
        yield Case(
            op,
            f"layer-{name}-{n}x{k}-m{batch}",
            fused,
            make=make,
            large=True,
            **shape,
            **gates[(turn + turn // 4) % 4],
        )


CASES = [*scaled_cases(), *layer_cases(), *epilogue_and_scale_cases(), *prologue_cases(), *w4a8_cases()]
