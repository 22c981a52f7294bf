"""Cases of the quantize family. A block covers 32 rows by 256 columns, and a thread 4 rows by 8."""

from itertools import product

import torch

from cases import gemv
from cases.case import Case
from support.tensors import BF16, E8M0, F16, F32, FLOATS, short_name

SIZES = [(1, 32), (3, 96), (4, 256), (5, 288), (31, 224), (32, 512), (33, 544), (136, 2080)]


def _weight_of(make):
    def weight(random, batch=40, **parameters):
        """A GEMV's arguments but for x. `batch` is N."""
        args = make(random, n=batch, **parameters)
        del args["x"]
        return args

    return weight


int4, fp4 = _weight_of(gemv.int4), _weight_of(gemv.fp4)


def activations(random, batch=5, k=288, dtype=BF16, global_scale=None, spread=0):
    """Arguments of `quantize_fp4`. `global_scale` is a shape. Blocks are 2^-spread to 2^spread in size."""
    outer = gemv.outer_shape(batch)
    sizes = random.uniform((*outer, k // 16, 1), -spread, spread).exp2()
    args = {"x": (random.normal((*outer, k // 16, 16)) * sizes).flatten(-2).to(dtype)}
    if global_scale is not None:
        args["global_scale"] = random.uniform(global_scale, 1, 100)
    return args


def int4_cases():
    def case(name, **parameters):
        return Case("dequantize_int4", name, int4, **parameters)

    for (n, k), perm in product(SIZES, (None, torch.int32)):
        name = f"n{n}-k{k}" + "-perm" * bool(perm)
        yield case(name, batch=n, k=k, group=64, zeros=8, perm=perm, sanitize=n == 33)
    for dtype, out_dtype in product(FLOATS, (None, *FLOATS)):
        name = f"{short_name(dtype)}-to-{short_name(out_dtype) if out_dtype else 'default'}"
        yield case(name, dtype=dtype, out_dtype=out_dtype, zeros=128)
    for dtype, perm in product((F16, F32), (None, torch.int32)):
        yield case(
            f"{short_name(dtype)}-scales" + "-perm" * bool(perm), dtype=dtype, perm=perm, sanitize=True
        )
    for group in (32, 96, 128, 1152, 2048):
        yield case(f"g{group}", k=1152, group=group)
        yield case(f"g{group}-perm", k=1152, group=group, perm=torch.int64, out_dtype=F32)
    yield case("rows-beyond-shared-memory", batch=5, k=120064, perm=torch.int32, sanitize=True)
    everything = {"k": 288, "group": 64, "zeros": 8, "perm": torch.int32, "out_dtype": F16}
    yield case("typical", batch=6, **everything)
    yield case("empty", batch=0, **everything)
    yield case("4096x14336", batch=4096, k=14336, zeros=8, large=True)
    yield case("4096x14336-perm", batch=4096, k=14336, zeros=8, perm=torch.int32, large=True)
    yield case("longest-row", batch=1, k=2**24, large=True)


def fp4_cases():
    def case(name, **parameters):
        return Case("dequantize_fp4", name, fp4, **parameters)

    for n, k in SIZES:
        yield case(f"n{n}-k{k}", batch=n, k=k, alpha=(n,), out_dtype=BF16, sanitize=n == 33)
    for out_dtype, alpha in product(FLOATS, (None, ())):
        name = f"every-scale-to-{short_name(out_dtype)}" + "-alpha" * (alpha is not None)
        yield case(name, every_scale=True, alpha=alpha, out_dtype=out_dtype)
    for shape in [(), (1,), (40,), (1, 1), (1, 40), (3, 1), (3, 40)]:
        name = "alpha" + "x".join(map(str, shape))
        yield case(f"stack-{name}", matrices=3, k=96, alpha=shape, out_dtype=F32)
        if shape[:1] != (3,):
            yield case(name, k=96, alpha=shape)
    yield case("mx", k=288, matrices=2, alpha=(2, 1), mx=E8M0, sanitize=True)
    yield case("mx-every-scale", mx=torch.uint8, every_scale=True, out_dtype=F32)
    yield case("float4-dtype", packed_dtype=gemv.FP4)
    yield case("stack-of-none", matrices=0)
    yield case("typical", batch=6, k=288, matrices=2, alpha=(2, 1), out_dtype=BF16)
    yield case("empty", batch=0, k=288, matrices=2, alpha=(2, 1), out_dtype=BF16)
    yield case("4096x14336", batch=4096, k=14336, alpha=(1,), out_dtype=BF16, large=True)
    yield case("largest-stack", batch=3, k=32, matrices=65535, large=True)


def activation_cases():
    def case(name, **parameters):
        return Case("quantize_fp4", name, activations, **parameters)

    for dtype in FLOATS:
        name = short_name(dtype)
        for m, k in SIZES:
            yield case(f"{name}-m{m}-k{k}", batch=m, k=k, dtype=dtype, global_scale=(), sanitize=m == 33)
        yield case(f"{name}-every-scale", batch=64, k=1024, dtype=dtype, spread=14)
    yield case("vector", batch=())
    yield case("3d-x", batch=(2, 3), global_scale=(1,))
    yield case("typical", batch=6, global_scale=(1,))
    yield case("empty", batch=0, global_scale=(1,))
    yield case("2048x7168", batch=2048, k=7168, global_scale=(1,), spread=8, large=True)
    yield case("many-rows", batch=32 * 65536 + 3, k=32, large=True)


CASES = [*int4_cases(), *fp4_cases(), *activation_cases()]
