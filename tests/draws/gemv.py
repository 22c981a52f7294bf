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


def activation(draw, gated):
    if not gated:
        return {"activation": draw.choice(scaled.X_GATES[:-1])} if draw.random() < 0.25 else {}
    return draw.some(
        activation=draw.choice(scaled.X_GATES),
        gate_limit=draw.choice((0.0, 0.3, 7.0)),
        gate_layout=draw.choice(("interleaved", "stacked")),
    )


def keep_in_range(parameters, gated, x_dtype):
    """A gate or ReLU^2 squares a sum, past fp16's range."""
    squares = gated or parameters.get("activation") == "relu2" or parameters.get("x_gate")
    if squares and "gate_limit" not in parameters and parameters.get("out_dtype", x_dtype) == gemv.F16:
        parameters["out_dtype"] = gemv.F32


def fused(op, draw, **parameters):
    fusions = [fusion for fusion in gemv.FUSIONS if draw.random() < (0.4 if fusion == "gated" else 0.25)]
    gated = "gated" in fusions
    parameters |= activation(draw, gated)
    keep_in_range(parameters, gated, parameters["dtype"])
    if fusions or "activation" in parameters:
        parameters.pop("outlier", None)
        parameters["n"] += parameters["n"] % 2 * gated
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
    parameters = common(draw, 32) | draw.some(alpha=(), out_dtype=draw.float_dtype(), mx=gemv.E8M0)
    if draw.flag():
        return fused("fp4_gemv", draw, dtype=draw.float_dtype(), **parameters)
    dtype = draw.choice((draw.float_dtype(), gemv.FP4))
    return gemv.fp4(draw.tensors, dtype=dtype, **parameters, **draw.some(matrices=draw.size(3)))


DRAWS = {"gemv": plain, "gemv_int4": int4, "fp4_gemv": fp4}
