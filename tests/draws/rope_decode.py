"""Random calls of `rope_paged_decode`."""

from cases import rope_decode
from cases.attention_inputs import LAYOUTS
from draws.attention import SCALES


def step(draw):
    lengths = [draw.size(draw.choice((40, 400 * draw.wide)), least=0) for _ in range(draw.size(5))]
    kv_heads, rotary = draw.size(3), draw.size(128, 16)
    dtype, cache = draw.choice(rope_decode.DTYPES)
    return rope_decode.step(
        draw.tensors,
        lengths,
        rotary,
        norms=draw.choice(("", "q", "k", "qk")),
        norm_dtype=draw.float_dtype(),
        table_dtype=draw.float_dtype(),
        table=draw.choice(("block", "flat")),
        heads=(kv_heads * draw.size(9), kv_heads),
        head_size=max(rotary, draw.size(128, 8)),
        dtype=dtype,
        cache=cache,
        page_size=draw.size(40),
        layout=draw.choice(LAYOUTS),
        index=draw.index_dtype(),
        scales=draw.choice(SCALES),
        interleaved=draw.flag(),
        **draw.some(window=draw.size(600), sm_scale=draw.uniform(0.01, 0.3)),
    )


DRAWS = {"rope_paged_decode": step}
