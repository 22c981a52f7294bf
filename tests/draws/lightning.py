"""Random steps of linear attention."""

from cases import lightning


def step(draw):
    sizes = draw.size(min(128 * draw.wide, 512), 8), draw.size(min(128 * draw.wide, 512), 8)
    shape = {"batch": draw.size(4), "heads": draw.size(3), "sizes": sizes}
    if draw.random() < 0.2:  # Enough for wide strips
        shape = {"batch": 5 * draw.wide, "heads": 8, "sizes": (draw.size(128, 8), 128)}
    dtypes = {"dtype": draw.float_dtype(), "slope_dtype": draw.float_dtype()}
    args = lightning.step(
        draw.tensors, **shape, **dtypes, **draw.some(slots=draw.index_dtype(), in_place=False)
    )
    if args["slots"] is not None and draw.flag():
        args["slots"][0] = draw.choice((-1, len(args["state"])))
    return args


DRAWS = {"lightning_attention_decode": step}
