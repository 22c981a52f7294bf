"""Random calls of the product with routed experts."""

from cases import experts, gemv, scaled
from draws.gemv import activation, keep_in_range
from draws.scaled import SCALINGS, scale_dtype, stackable

K_STEPS = {"plain": 8, "fp8": 16, "int4": 32, "fp4": 32, "mxfp4": 32}


def product(draw):
    kind = draw.choice(tuple(K_STEPS))
    options = draw.flags("x_for_each", "input_scales", "gated", "constant_experts", "batch_invariant")
    options |= draw.some(out_dtype=draw.float_dtype(), routing_weights=draw.float_dtype())
    options |= draw.some(bias=draw.float_dtype())
    dtype = draw.choice(gemv.HALVES)
    if kind == "int4":
        options |= {"group": draw.size(512, draw.choice((32, 128))), "scale_dtype": draw.float_dtype()}
        options |= draw.some(zeros=8)
    elif kind != "plain" and draw.random() < 0.3:
        options["quantized_x"], dtype = True, gemv.BF16
    if kind == "fp8":
        options |= {"scale_dtype": scale_dtype(draw), "x_scale_dtype": scale_dtype(draw)}
        if "quantized_x" in options:
            options |= draw.some(x_scaling=draw.choice(SCALINGS))
        elif draw.random() < 0.7:
            options["quantize_x"] = draw.choice(scaled.QUANTIZATIONS)
    if "quantized_x" not in options and draw.random() < 0.3:
        options["norm"] = draw.choice((dtype, draw.float_dtype()))
    if "routing_weights" in options:
        options |= draw.flags("residual")

    gated = options.get("gated", False)
    options |= activation(draw, gated)
    keep_in_range(options, gated, dtype)
    step = 8 if "routing_weights" in options else 1
    n = draw.size(48 * draw.wide, step) * (1 + gated)
    if kind == "fp8" and gated and options.get("gate_layout", "stacked") == "stacked":
        n = stackable(n)
    count = draw.size(3 * draw.wide)
    others = draw.choice((0, 0, 5))  # Experts of other ranks
    batch = draw.choice((1, draw.rows(8), draw.rows(20 * draw.wide), draw.randint(20, 80 * draw.wide)))
    return experts.product(
        draw.tensors,
        kind,
        experts=count,
        all_experts=count + others,
        first_expert=others // 2,
        n=n,
        k=draw.size(draw.choice((300, 600 * draw.wide)), K_STEPS[kind]),
        batch=batch,
        top_k=draw.size(min(count + others, 10)),
        crowded=draw.choice((0, batch)),
        dtype=dtype,
        **draw.some(alpha=draw.choice(((), (count, 1), (count, n)))),
        **options,
    )


DRAWS = {"moe_gemv": product}
