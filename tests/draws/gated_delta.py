"""Random steps of the gated delta rule."""

from cases import gated_delta
from support.tensors import F32


def step(draw):
    key_heads, dtype = draw.size(2 * draw.wide), draw.float_dtype()
    args = gated_delta.step(
        draw.tensors,
        batch=draw.size(4),
        heads=(key_heads, key_heads * draw.size(9 if draw.random() < 0.2 else 3)),
        sizes=(draw.size(128, 8), draw.size(128, 8)),
        dtype=dtype,
        state_dtype=draw.choice((dtype, F32)),
        weight_dtype=draw.float_dtype(),
        gate=draw.choice((None, "silu", "sigmoid")),
        **draw.flags("by_column", "bias", "norm", "channels_last"),
        **draw.some(slots=draw.index_dtype(), drafts=draw.size(4)),
    )
    if args["slots"] is not None and draw.flag():
        slots = args["slots"].view(-1)
        slots[draw.randrange(len(slots))] = draw.choice((-1, len(args["state"])))
    return args


DRAWS = {"gated_delta_decode": step}
