"""Random calls of the 16-bit and 4-bit products."""

from cases import gemv, scaled


def sizes_and_options(draw, k_step):
    sizes = {
        "n": draw.size(100 * draw.wide),
        "k": draw.size(2400, k_step),
        "batch": draw.rows(draw.choice((16, 80))),
    }
    return sizes | draw.some(bias=draw.float_dtype()) | draw.flags("constant_weights", "batch_invariant")


def common(draw, k_step):
    return sizes_and_options(draw, k_step) | draw.some(outlier=draw.choice((2**8, 2**16)))


def fused(op, draw, **parameters):
    fusions = [fusion for fusion in gemv.FUSIONS if draw.random() < 0.25]
    if fusions:
        parameters.pop("outlier", None)  # Gating would square it, past fp16's range
        parameters["n"] += parameters["n"] % 2 * ("gated" in fusions)
    return gemv.fused(op, draw.tensors, fusions, **parameters)


def plain(draw):
    options = draw.some(out_dtype=draw.float_dtype())
    return fused("gemv", draw, dtype=draw.choice(gemv.HALVES), **common(draw, 8), **options)


def int4(draw):
    dtypes = {"dtype": draw.float_dtype(), "scale_dtype": draw.float_dtype()}
    options = draw.some(zeros=8, perm=draw.index_dtype(), out_dtype=draw.float_dtype())
    options["group"] = draw.size(512, draw.choice((32, 128)))
    if draw.random() < 1 / 3:
        scaling = draw.choice(("tensor", "row", "flat"))
        return scaled.w4a8(draw.tensors, scaling=scaling, **dtypes, **sizes_and_options(draw, 32), **options)
    return fused("gemv_int4", draw, **dtypes, **common(draw, 32), **options)


def fp4(draw):
    parameters = common(draw, 32) | draw.some(alpha=(), out_dtype=draw.float_dtype())
    if draw.flag():
        return fused("fp4_gemv", draw, dtype=draw.float_dtype(), **parameters)
    dtype = draw.choice((draw.float_dtype(), gemv.FP4))
    return gemv.fp4(draw.tensors, dtype=dtype, **parameters, **draw.some(matrices=draw.size(3)))


DRAWS = {"gemv": plain, "gemv_int4": int4, "fp4_gemv": fp4}
