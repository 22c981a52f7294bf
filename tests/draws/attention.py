"""Random calls of the attention family."""

from functools import partial

from cases import attention_inputs as inputs
from cases.attention import DTYPES, FP8_QUERIES

SCALES = (None, "scalar", "tensor", "head")


def decode(make, tables, draw):
    lengths = [draw.size(draw.choice((40, 400 * draw.wide)), least=0) for _ in range(draw.size(5))]
    kv_heads = draw.size(3)
    dtype, cache = draw.choice([*DTYPES, FP8_QUERIES])
    most_tokens = draw.choice((6, 6, min(128, 20 * draw.wide)))
    options = draw.some(
        q_lens=[draw.size(most_tokens, least=0) for _ in lengths],
        mask=draw.choice(("tree", "any")),
        spare_tokens=draw.size(3),
        window=draw.size(600),
        soft_cap=draw.uniform(0.5, 60),
        sm_scale=draw.uniform(0.01, 0.3),
    )
    if tables == ["dense"]:
        options |= draw.some(starts=[draw.size(length + 2, least=0) for length in lengths])
    return make(
        draw.tensors,
        lengths=lengths,
        table=draw.choice(tables),
        heads=(kv_heads * draw.size(9), kv_heads),
        head_size=draw.size(512, 8),
        dtype=dtype,
        cache=cache,
        page_size=draw.size(40),
        layout=draw.choice(inputs.LAYOUTS),
        index=draw.index_dtype(),
        scales=draw.choice(SCALES),
        option_dtype=draw.float_dtype(),
        **draw.flags("sinks", "alibi", "lse_base2", "batch_invariant"),
        **options,
    )


def merge(make, draw, **more):
    shape = {"batch": draw.rows(), "heads": draw.size(5), "head_size": draw.size(300)}
    return make(draw.tensors, dtype=draw.float_dtype(), lse_base2=draw.flag(), **shape, **more)


def cache_write(draw):
    dtype, cache = draw.choice(DTYPES)
    sizes = {"batch": draw.rows(), "head_size": draw.size(512, 8)}
    return sizes | {
        "dtype": dtype,
        "cache": cache,
        "layout": draw.choice(inputs.LAYOUTS),
        "scales": draw.choice(SCALES),
    }


def append(draw):
    shape = {"kv_heads": draw.size(4), "page_size": draw.size(20)}
    return inputs.append(draw.tensors, index=draw.index_dtype(), **shape, **cache_write(draw))


DRAWS = {
    "flash_decode": partial(decode, inputs.decode, ["dense"]),
    "flash_decode_out": partial(decode, inputs.with_out(inputs.decode), ["dense"]),
    "gqa_paged_decode": partial(decode, inputs.decode, ["block", "flat"]),
    "gqa_paged_decode_out": partial(decode, inputs.with_out(inputs.decode), ["block", "flat"]),
    "merge_state": lambda draw: merge(inputs.two_states, draw, lse_head_major=draw.flag()),
    "merge_state_out": lambda draw: merge(
        inputs.with_out(inputs.two_states), draw, **draw.flags("lse", "lse_head_major")
    ),
    "merge_states": lambda draw: merge(inputs.states, draw, parts=draw.size(9, least=0)),
    "append_kv": append,
}
