"""Cases of the GEMV family, chosen to meet every kernel and the edges of its tiles, chunks and groups."""

import math
from functools import partial
from itertools import cycle, product

import torch

from cases.case import Case
from support.tensors import BF16, E4M3, E8M0, F16, F32, FLOATS, short_name

FP4 = torch.float4_e2m1fn_x2
ROWS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 35, 70, 131)
ROWS_OF_EACH_KERNEL = (1, 16, 17, 35, 70)
INVARIANT_ROWS = (1, 32, 33, 129)
TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 128)
CUBLAS_ROWS = (27, 77)  # Enough under any weights
PASS_ROWS = 8192
HALVES = (F16, BF16)
INT4_VARIANTS = ((128, None), (128, 8), (32, 8))  # A group size and a bound on zeros for each decoder
FUSIONS = ("norm", "gated", "residual")
# Every activation, with and without a gate, and each order of the gates with and without a limit.
ACTIVATIONS = {
    "gelu-stacked": {"gated": True, "activation": "gelu", "gate_layout": "stacked"},
    "gelu_tanh-interleaved": {"gated": True, "activation": "gelu_tanh", "gate_layout": "interleaved"},
    "relu2-gated": {"gated": True, "activation": "relu2", "gate_limit": 9.5},
    "swiglu_oai": {
        "gated": True,
        "activation": "swiglu_oai",
        "gate_limit": 0.7,
        "gate_layout": "interleaved",
    },
    "silu-stacked-limit": {"gated": True, "gate_limit": 1.3, "gate_layout": "stacked"},
    **{f"{name}-ungated": {"activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}
LONG_K = 8480  # 16 rows of this length do not fit in shared memory


def activations(random, shape, dtype, outlier=None):
    """With `outlier`, one value in each row is about that many times the size of the rest."""
    if outlier is None:
        return random.normal(shape, dtype)
    x = random.uniform(shape, -1, 1) / 2**7  # Leaves room for 2^20 in fp16
    columns = random.integers((*shape[:-1], 1), 0, shape[-1])
    return x.scatter_(-1, columns, random.uniform(columns.shape, -1, 1) * outlier / 2**7).to(dtype)


def outer_shape(batch):
    return (batch,) if isinstance(batch, int) else batch


def plain(random, n=40, k=512, batch=1, dtype=BF16, bias=None, outlier=None, **options):
    """Arguments of `gemv`. `bias` is a dtype."""
    args = {
        "weight": (random.normal((n, k)) / 16).to(dtype),
        "x": activations(random, (*outer_shape(batch), k), dtype, outlier),
    }
    if bias:
        args["bias"] = random.normal((n,), bias)
    return args | options


def int4(
    random,
    n=40,
    k=512,
    batch=1,
    group=128,
    dtype=BF16,
    scale_dtype=None,
    zeros=None,
    bias=None,
    perm=None,
    outlier=None,
    **options,
):
    """Arguments of `gemv_int4`. `zeros` bounds the zero points; `bias` and `perm` are dtypes."""
    groups = (n, math.ceil(k / group))
    args = {
        "weight": random.integers((n, k // 2), 0, 256, torch.uint8).view(torch.int32),
        "scales": (random.normal(groups) / 64).to(scale_dtype or dtype),
        "x": activations(random, (*outer_shape(batch), k), dtype, outlier),
    }
    if k % group:
        args["group_size"] = group
    if zeros:
        args["zeros"] = random.integers(groups, -zeros, zeros, torch.int8)
    if bias:
        args["bias"] = random.normal((n,), bias)
    if perm:
        args["x_perm"] = random.permutation(k).to(perm)
    return args | options


def _nvfp4(random, outer, k, every_scale, packed_dtype):
    """Every e2m1 code, under scales from 1/8 to 2, or under every e4m3 code but the two NaNs."""
    codes = random.integers((*outer, k // 2), 0, 256, torch.uint8).view(packed_dtype)
    shape = (*outer, k // 16)
    if every_scale:
        scales = random.integers(shape, 0, 0x7F, torch.uint8) | random.integers(shape, 0, 2, torch.uint8) << 7
    else:
        scales = random.integers(shape, 0x20, 0x41, torch.uint8)
    return codes, scales.view(E4M3)


def fp4(
    random,
    n=40,
    k=512,
    batch=1,
    matrices=None,
    dtype=BF16,
    alpha=None,
    bias=None,
    bias_shape=None,
    outlier=None,
    every_scale=False,
    packed_dtype=torch.uint8,
    mx=None,
    **options,
):
    """Arguments of `fp4_gemv`. `matrices` is L, `dtype` is x's and may be FP4, and `alpha` is a shape.

    `mx` is the dtype of MXFP4's scales. With `every_scale` they run from 2^-60 to 2^60.
    """
    stack = () if matrices is None else (matrices,)
    outer = (*stack, *outer_shape(batch))
    args = {}
    args["weight"], args["weight_scales"] = _nvfp4(random, (*stack, n), k, every_scale, packed_dtype)
    if mx:
        exponents = (67, 188) if every_scale else (116, 124)
        args["weight_scales"] = random.integers((*stack, n, k // 32), *exponents, torch.uint8).view(mx)
    if dtype == FP4:
        args["x"], args["x_scales"] = _nvfp4(random, outer, k, every_scale, packed_dtype)
    else:
        args["x"] = activations(random, (*outer, k), dtype, outlier)
    if alpha is not None:
        args["alpha"] = random.uniform(alpha, -0.3, 0.3)
    if bias:
        args["bias"] = random.normal(bias_shape or (n,), bias)
    return args | options


MAKERS = {"gemv": plain, "gemv_int4": int4, "fp4_gemv": fp4}


def fused(op, random, fusions=FUSIONS, norm_dtype=None, **parameters):
    """Arguments of any of the ops, with the named fusions."""
    args = MAKERS[op](random, **parameters)
    x = args["x"]
    if "norm" in fusions:
        # Rows of different sizes, the least of them small enough for eps to matter.
        x *= random.uniform((*x.shape[:-1], 1), -6, 0).exp2().to(x.dtype)
        args |= {"norm_weight": random.uniform(x.shape[-1:], -1, 1, norm_dtype or x.dtype), "norm_eps": 1e-3}
    if "gated" in fusions:
        args["gated"] = True
    if "residual" in fusions:
        outputs = len(args["weight"]) // (2 if args.get("gated") else 1)
        args["residual"] = random.normal((*x.shape[:-1], outputs), args.get("out_dtype", x.dtype))
    return args


def x_name(dtype):
    return "fp4" if dtype == FP4 else short_name(dtype)


def width_cases(case, name, columns_per_row=1, **common):
    """A tile is as wide as x only if the weights alone fill the GPU: the emulator's, or then a real one."""
    for width in TILE_WIDTHS:
        rows = width // columns_per_row - 1
        shape = {"batch": rows, "k": 288, "batch_invariant": width == 16}
        yield case(f"{name}-width{width}", n=2300, **shape | common)
        yield case(
            f"{name}-width{width}-tall", n=25000, large=True, sanitize=width % 48 == 0, **shape | common
        )


def tile_cases(case, name, dtype, **common):
    """Each width of tile, and batch invariance with K whole and then split."""
    if dtype == BF16:
        yield from width_cases(case, name, dtype=dtype, **common)
    else:
        yield from (
            each
            for each in width_cases(case, name, 4 if dtype == F32 else 1, dtype=dtype, **common)
            if each.large
        )
    for rows in INVARIANT_ROWS:
        sizes = {"n": 136, "batch": rows, "dtype": dtype, "sanitize": dtype in HALVES}
        yield case(f"{name}-tile-m{rows}-short-k", k=160, batch_invariant=True, **sizes, **common)
        yield case(
            f"{name}-tile-m{rows}-split-k", k=2080, batch_invariant=True, **sizes | {"n": 20}, **common
        )
    yield case(f"{name}-invariant-passes", n=3, k=160, batch=515, dtype=dtype, batch_invariant=True, **common)


def plain_cases():
    def case(name, **parameters):
        return Case("gemv", name, plain, **parameters)

    rows = cycle((1, 3, 16, 2, 7, 20, 70))
    for dtype in HALVES:
        name = short_name(dtype)
        for batch in ROWS:
            # An fp32 bias keeps more than 16 rows on our own kernels.
            shape = {"batch": batch, "k": 584, "bias": F32 if batch > 16 else None}
            yield case(f"{name}-m{batch}", dtype=dtype, sanitize=batch in ROWS_OF_EACH_KERNEL, **shape)
        for n, k in [(1, 8), (15, 24), (17, 56), (16, 64), (136, 72), (600, 136), (129, 120), (7, 2088)]:
            yield case(f"{name}-n{n}-k{k}", n=n, k=k, dtype=dtype, batch=next(rows))
            yield case(
                f"{name}-n{n}-k{k}-invariant", n=n, k=k, dtype=dtype, batch=next(rows), batch_invariant=True
            )
        for out_dtype, batch in product(FLOATS, (2, 20)):
            suffix = f"m{batch}-to-{short_name(out_dtype)}"
            yield case(f"{name}-{suffix}", dtype=dtype, out_dtype=out_dtype, bias=out_dtype, batch=batch)
        yield from tile_cases(case, name, dtype, bias=F32)
        yield case(f"{name}-outlier", n=64, k=1024, batch=4, dtype=dtype, outlier=2**20, out_dtype=F32)
        yield case(f"{name}-long-k", n=20, k=LONG_K + 8, batch=16, dtype=dtype, sanitize=True)
        yield case(f"{name}-long-k-one-row", n=3, k=120072, dtype=dtype, sanitize=True)
        yield case(f"{name}-several-passes", n=3, k=8, batch=PASS_ROWS + 5, dtype=dtype, batch_invariant=True)
        yield case(f"{name}-many-rows", batch=(3, 7), dtype=dtype, bias=dtype)
    yield case("vector", batch=())
    yield case("3d-x", batch=(2, 3))
    yield case("constant-weights", n=200, k=1024, constant_weights=True, sanitize=True)
    yield case("no-outputs", n=0)
    yield case("typical", batch=4, k=296, bias=F16, out_dtype=F32)
    yield case("empty", batch=0, k=296, bias=F16, out_dtype=F32)
    for (n, k), batch in [*product([(4864, 896), (4096, 14336)], (1, 16)), ((6144, 4096), 300)]:
        yield case(f"{n}x{k}-m{batch}", n=n, k=k, batch=batch, large=True)
    yield case("6144x4096-m300-invariant", n=6144, k=4096, batch=300, batch_invariant=True, large=True)
    yield case("output-head", n=151936, k=896, batch=2, out_dtype=F32, large=True)


def int4_cases():
    def case(name, **parameters):
        return Case("gemv_int4", name, int4, **parameters)

    for dtype, rows, group, zeros in product(FLOATS, ROWS, (128, 96), (None, 8)):
        name = f"{short_name(dtype)}-m{rows}-g{group}" + "-zeros" * bool(zeros)
        sanitize = rows in ((2, 17) if dtype == F32 else ROWS_OF_EACH_KERNEL) and bool(zeros or group == 128)
        yield case(name, dtype=dtype, batch=rows, k=1152, group=group, zeros=zeros, sanitize=sanitize)
    rows = cycle((1, 3, 16, 2, 7))
    for k, group in [
        *((32, 32), (32, 128), (96, 32), (224, 32), (256, 256), (288, 64), (384, 128), (416, 128)),
        *((640, 128), (800, 160), (896, 896), (928, 928), (1056, 256), (1536, 384), (2080, 1024)),
    ]:
        for dtype in FLOATS:
            yield case(
                f"{short_name(dtype)}-k{k}-g{group}", k=k, group=group, batch=next(rows), dtype=dtype, zeros=8
            )
    for n in (1, 7, 15, 16, 17, 136, 1000):
        yield case(f"n{n}", n=n, k=288, group=32, batch=next(rows), bias=BF16)
    for dtype, other in product(FLOATS, repeat=2):
        name = f"{short_name(dtype)}-{short_name(other)}-scales-and-bias"
        yield case(name, dtype=dtype, scale_dtype=other, bias=other, batch=2, k=640)
    for dtype, batch in product(FLOATS, (1, 4, 16, 20)):
        name, common = f"{short_name(dtype)}-m{batch}", {"dtype": dtype, "batch": batch}
        yield case(f"{name}-any-zeros", zeros=128, **common)
        yield case(f"{name}-perm", perm=torch.int64 if batch == 4 else torch.int32, k=544, **common)
        for power, zeros in [(10, None), (20, None), (20, 8)]:
            suffix = f"outlier{power}" + "-zeros" * bool(zeros)
            yield case(f"{name}-{suffix}", n=64, k=1024, outlier=2**power, zeros=zeros, **common)
    for dtype in FLOATS:
        name, common = short_name(dtype), {"dtype": dtype, "zeros": 8}
        for group in (128, 96):
            shape = {"n": 40, "k": LONG_K, "batch": 16, "group": group}
            yield case(f"{name}-long-k-g{group}", bias=dtype, sanitize=dtype != F32, **shape, **common)
        yield case(f"{name}-many-outputs", n=700, k=544, batch=20, **common)
        yield case(f"{name}-several-passes", n=3, k=32, batch=PASS_ROWS + 5, batch_invariant=True, **common)
        yield case(f"{name}-many-rows", k=160, group=64, batch=CUBLAS_ROWS, bias=dtype, **common)
        yield case(f"{name}-long-k-perm", n=20, k=9120, batch=19, group=96, perm=torch.int32, **common)
        yield case(f"{name}-long-k-one-row", n=17, k=120064, group=120064, **common)
    for dtype, (group, zeros) in product(FLOATS, INT4_VARIANTS):
        name = f"{short_name(dtype)}-g{group}" + "-zeros" * bool(zeros)
        yield from tile_cases(case, name, dtype, group=group, zeros=zeros, bias=dtype)
        shape = {"n": 20, "k": 2 * LONG_K, "batch": 8, "group": group, "zeros": zeros}
        yield case(f"{name}-m8-long-k", dtype=dtype, sanitize=dtype in HALVES, **shape)
    for dtype in HALVES:
        for name, options in {
            "g32": {"group": 32},
            "g96-any-zeros": {"k": 1152, "group": 96, "zeros": 128},
            "one-group": {"k": 896, "group": 896, "zeros": 8},
            "perm": {"perm": torch.int32},
            "long-k": {"k": LONG_K, "n": 20},
        }.items():
            shape = {"n": 72, "k": 1184, "batch": 211, "sanitize": dtype == BF16} | options
            yield case(f"{short_name(dtype)}-rounded-{name}", dtype=dtype, **shape)
    yield case("windows-across-groups", n=64, k=17408, group=1024, zeros=8, batch=17)
    yield case("sharded-layer", n=136, k=10944, group=64, zeros=8)
    for rows in (2, 20):
        yield case(f"m{rows}-to-f32", batch=rows, out_dtype=F32)
    # Whole tiles, and then one for each cluster to share. A window of scales starts within a group.
    for n in (2400, 2600, 3100):
        yield case(f"last-wave-n{n}", n=n, k=1152, group=384, zeros=8, batch=17, bias=BF16)
    yield case("vector", batch=())
    yield case("3d-x", batch=(2, 3))
    yield case("constant-weights", n=200, k=1024, zeros=8, constant_weights=True, sanitize=True)
    yield case("no-outputs", n=0)
    everything = {"k": 288, "group": 64, "zeros": 8, "bias": BF16, "perm": torch.int32}
    yield case("typical", batch=4, **everything)
    yield case("empty", batch=0, **everything)
    for (n, k), batch in [
        *product([(4864, 896), (4096, 14336), (28672, 4096)], (1, 16)),
        *product([(6144, 4096), (4096, 14336)], (32, 64, 128, 256, 512)),
        ((37888, 3584), 40),
    ]:
        yield case(f"{n}x{k}-m{batch}", n=n, k=k, batch=batch, large=True)
    yield case("4096x4096-f16-zeros", n=4096, k=4096, batch=3, dtype=F16, zeros=8, group=64, large=True)
    yield case("7168x16384-f32", n=7168, k=16384, batch=2, dtype=F32, constant_weights=True, large=True)
    yield case("a-million-rows", n=16, k=32, group=32, batch=16 * 65536 + 3, bias=F32, large=True)


def fp4_cases():
    def case(name, **parameters):
        return Case("fp4_gemv", name, fp4, **parameters)

    dtypes = (*FLOATS, FP4)
    for dtype, rows in product(dtypes, ROWS):
        sanitize = rows in (ROWS_OF_EACH_KERNEL if dtype in HALVES else (2, 17))
        yield case(f"{x_name(dtype)}-m{rows}", dtype=dtype, batch=rows, k=1152, sanitize=sanitize)
    rows = cycle((1, 3, 16, 2, 7))
    for dtype in dtypes:
        name = x_name(dtype)
        for n, k in [(1, 32), (15, 96), (17, 224), (16, 256), (136, 288), (600, 544), (7, 2080)]:
            yield case(f"{name}-n{n}-k{k}", n=n, k=k, dtype=dtype, batch=next(rows))
        for out_dtype in FLOATS:
            suffix = f"to-{short_name(out_dtype)}"
            yield case(f"{name}-{suffix}", dtype=dtype, out_dtype=out_dtype, bias=out_dtype, batch=next(rows))
        for batch in (1, 16):
            yield case(
                f"{name}-m{batch}-every-scale", dtype=dtype, batch=batch, every_scale=True, out_dtype=F32
            )
        yield from tile_cases(case, name, dtype, alpha=(), bias=BF16)
        yield case(f"{name}-long-k", k=LONG_K, batch=16, dtype=dtype, alpha=(), bias=F32, sanitize=True)
        yield case(f"{name}-several-passes", n=3, k=32, matrices=2, batch=PASS_ROWS + 5, dtype=dtype)
        yield case(f"{name}-many-rows", k=96, batch=CUBLAS_ROWS, dtype=dtype, alpha=(40,))
        yield case(
            f"{name}-long-k-one-row", n=17, k=120064, dtype=dtype, out_dtype=F32, sanitize=dtype in HALVES
        )
        yield case(f"{name}-stack", matrices=3, batch=18, k=288, dtype=dtype, alpha=(3, 40), sanitize=True)
    for dtype, batch, power in product(FLOATS, (1, 4, 16, 20), (10, 20)):
        name = f"{short_name(dtype)}-m{batch}-outlier{power}"
        yield case(name, n=64, k=1024, dtype=dtype, batch=batch, outlier=2**power, out_dtype=F32)
    for shape in [(), (1,), (40,), (1, 1), (1, 40), (3, 1), (3, 40)]:
        name = "alpha" + "x".join(map(str, shape))
        yield case(f"stack-{name}", matrices=3, batch=2, alpha=shape, bias=F16)
        if shape[:1] != (3,):
            yield case(name, batch=2, alpha=shape, bias=F32)
    for dtype, batch in product(dtypes, (1, 5, 20, 130)):
        name, mx = f"mx-{x_name(dtype)}-m{batch}", {"dtype": dtype, "batch": batch, "mx": torch.uint8}
        yield case(name, k=1184, bias=BF16, sanitize=dtype in HALVES, **mx)
        yield case(f"{name}-one-scale", n=17, k=32, **mx)
        yield case(f"{name}-every-scale", k=288, every_scale=True, out_dtype=F32, **mx)
    yield case("mx-e8m0-stack", matrices=3, batch=2, k=96, alpha=(3, 40), mx=E8M0)
    yield case("mx-many-rows", k=96, batch=CUBLAS_ROWS, mx=E8M0)
    yield case("mx-long-k", k=LONG_K, batch=16, mx=E8M0)
    yield case("stack-bias", matrices=3, batch=2, bias=BF16, bias_shape=(3, 40))
    for dtype, batch in product((BF16, FP4), (2, 20)):
        name = f"{x_name(dtype)}-stack-m{batch}-gelu"
        yield case(name, matrices=2, k=96, batch=batch, dtype=dtype, alpha=(2, 40), activation="gelu")
    yield case("stack-of-many", matrices=70, n=20, k=64)
    yield case("stack-of-none", matrices=0)
    yield case("no-outputs", n=0)
    yield case("vector", batch=(), alpha=(1, 40))
    for k in (64, 96, 4224):  # Rows of scales in whole words, or not
        yield case(f"fp4-x-k{k}", k=k, dtype=FP4, batch=3, every_scale=True, out_dtype=F32)
    yield case("fp4-vector", batch=(), dtype=FP4)
    yield case("3d-x", batch=(2, 3), alpha=(40,))
    yield case("fp4-3d-x", batch=(2, 3), dtype=FP4)
    yield case("float4-dtype", dtype=FP4, packed_dtype=FP4, batch=2)
    yield case("constant-weights", n=200, k=1024, constant_weights=True)
    everything = {"k": 288, "matrices": 2, "dtype": FP4, "alpha": (2, 40), "bias": F16, "out_dtype": BF16}
    yield case("typical", batch=4, **everything)
    yield case("empty", batch=0, **everything)
    for (n, k), batch in [
        *product([(4864, 896), (4096, 14336), (28672, 4096)], (1, 16)),
        *product([(6144, 4096), (4096, 14336)], (32, 64, 128, 256, 512)),
        ((37888, 3584), 40),
    ]:
        yield case(f"{n}x{k}-m{batch}", n=n, k=k, batch=batch, alpha=(1,), large=True)
    for n, k, matrices in [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4), (2432, 4608, 2)]:
        yield case(f"fp4-{n}x{k}x{matrices}", n=n, k=k, matrices=matrices, dtype=FP4, large=True)
    yield case("largest-stack", n=3, k=32, matrices=65535, large=True)


def fused_cases(op, dtypes, **common):
    def case(name, **parameters):
        return Case(op, f"fused-{name}", partial(fused, op), **{"k": 288} | common | parameters)

    for dtype, rows in product(dtypes, (1, 3, 8, 16, 17, 70)):
        # Panels of 150 rows start off every alignment.
        sanitize = dtype != F16 and rows in (1, 16, 70)
        yield case(
            f"{short_name(dtype)}-m{rows}", n=150, dtype=dtype, batch=rows, bias=dtype, sanitize=sanitize
        )
    for fusion, rows in product(FUSIONS, (1, 5, 20, math.prod(CUBLAS_ROWS))):
        yield case(
            f"only-{fusion}-m{rows}", fusions=[fusion], n=38 if fusion == "gated" else 37, k=96, batch=rows
        )
    for rows in INVARIANT_ROWS:
        yield case(f"tile-m{rows}-split-k", n=20, k=2080, batch=rows, batch_invariant=True)
    for (name, options), rows in product(ACTIVATIONS.items(), (3, 20)):
        # Stacked ups start off every alignment.
        shape = {"n": 150, "k": 160, "batch": rows, "bias": BF16, "sanitize": name == "silu-stacked-limit"}
        yield case(f"{name}-m{rows}", fusions=["residual"], out_dtype=F32, **shape, **options)
    for rows in (1, 16, 40):
        shape = {"n": 6, "k": LONG_K, "batch": rows, "batch_invariant": rows == 16}
        yield case(f"stacked-long-k-m{rows}", gate_layout="stacked", **shape)
    for rows in (2, 70):
        yield case(f"stacked-tall-m{rows}", n=1100, k=32, batch=rows, gate_layout="stacked")
    yield case("only-activation-many-rows", fusions=[], k=96, batch=CUBLAS_ROWS, activation="gelu")
    if op != "gemv_int4":
        for rows, fusions in product((2, 20), (FUSIONS, ["residual"])):
            yield case(f"{fusions[0]}-m{rows}-to-f32", n=70, batch=rows, fusions=fusions, out_dtype=F32)
    else:
        yield case("perm", batch=2, perm=torch.int32)
    yield case("f32-norm-weight", batch=2, norm_dtype=F32)
    yield case("two-slices-a-warp", n=20, k=4640, sanitize=True)
    yield case("long-k", n=20, k=LONG_K, batch=16, sanitize=True)
    yield case("tall-panels", n=2000, k=32, batch=9)
    yield case("several-passes", n=6, k=32, batch=PASS_ROWS + 5)
    yield case("vector", batch=(), constant_weights=True)
    yield case("3d-x", batch=(2, 3))
    yield case("no-outputs", n=0)
    yield case("empty", batch=0)
    yield case("typical", batch=4, bias=BF16)
    for (n, k), batch in product([(9728, 896), (4096, 14336), (28672, 4096)], (1, 16, 64)):
        yield case(f"{n}x{k}-m{batch}", n=n, k=k, batch=batch, large=True)
    for batch in (1, 16, 64, 300):
        shape = {"n": 5760, "k": 2880, "batch": batch, "bias": BF16, "large": True}
        yield case(f"stacked-5760x2880-m{batch}", **shape, **ACTIVATIONS["gelu-stacked"])


CASES = [
    *plain_cases(),
    *int4_cases(),
    *fp4_cases(),
    *fused_cases("gemv", HALVES),
    *fused_cases("gemv_int4", FLOATS, zeros=8),
    *fused_cases("fp4_gemv", FLOATS, alpha=(1,)),
    *(
        Case(
            "fp4_gemv", f"stacked-alpha-m{rows}", fp4, batch=rows, alpha=(40,), **ACTIVATIONS["gelu-stacked"]
        )
        for rows in (2, 20)
    ),
]
