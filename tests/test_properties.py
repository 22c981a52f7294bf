"""Seeded random calls, which mix the options and sizes that the fixed cases take one at a time."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from cases import attention_inputs, gemv, quantize, sampling
from cases.attention import DTYPES
from oracles import assert_right
from support.tensors import FLOATS, Random, assert_same_bits

randoms = st.integers(0, 2**16).map(Random)
floats = st.sampled_from(FLOATS)
indices = st.sampled_from([torch.int32, torch.int64])
layouts = st.sampled_from(attention_inputs.LAYOUTS)
scales = st.sampled_from([None, "scalar", "tensor", "head"])
rows = st.integers(1, 20)


def multiples(step, largest):
    return st.integers(1, largest // step).map(lambda count: count * step)


@st.composite
def decode_parameters(draw):
    lengths = draw(st.lists(st.integers(0, 40) | st.integers(0, 700), min_size=1, max_size=5))
    kv_heads = draw(st.integers(1, 3))
    dtype, cache = draw(st.sampled_from(DTYPES))
    fixed = {"lengths": lengths, "heads": (kv_heads * draw(st.integers(1, 9)), kv_heads)}
    required = {
        "table": st.sampled_from(["dense", "block", "flat"]),
        "head_size": multiples(8, 128) | multiples(8, 512),
        "page_size": st.integers(1, 40),
        "layout": layouts,
        "index": indices,
        "scales": scales,
        "option_dtype": floats,
        **dict.fromkeys(["sinks", "alibi", "lse_base2", "batch_invariant"], st.booleans()),
    }
    optional = {
        "q_lens": st.lists(st.integers(0, 6), min_size=len(lengths), max_size=len(lengths)),
        "mask": st.sampled_from(["tree", "any"]),
        "spare_tokens": st.integers(0, 3),
        "window": st.integers(1, 600),
        "soft_cap": st.floats(0.5, 60),
        "sm_scale": st.floats(0.01, 0.3),
    }
    return fixed | {"dtype": dtype, "cache": cache} | draw(st.fixed_dictionaries(required, optional=optional))


@given(randoms, decode_parameters())
def test_attention(backend, random, parameters):
    op = attention_inputs.decode_op(parameters["table"])
    assert_right(backend, op, attention_inputs.decode(random, **parameters))


@given(randoms, rows, st.integers(0, 9), st.integers(1, 5), st.integers(1, 300), floats, st.booleans())
def test_merge_states(backend, random, batch, parts, heads, head_size, dtype, lse_base2):
    args = attention_inputs.states(random, batch, parts, heads, head_size, dtype, lse_base2=lse_base2)
    assert_right(backend, "merge_states", args)


@given(
    randoms,
    rows,
    st.integers(1, 4),
    multiples(8, 512),
    st.sampled_from(DTYPES),
    rows,
    layouts,
    indices,
    scales,
)
def test_append_kv(backend, random, batch, kv_heads, head_size, dtypes, page_size, layout, index, scale):
    args = attention_inputs.append(
        random, batch, kv_heads, head_size, *dtypes, page_size, layout, index, scale
    )
    assert_right(backend, "append_kv", args)


gemv_sizes = {"n": st.integers(1, 100), "k": multiples(32, 2400), "batch": rows | st.integers(1, 80)}
gemv_options = {
    "bias": floats,
    "outlier": st.sampled_from([2**8, 2**16]),
    "constant_weights": st.booleans(),
    "batch_invariant": st.booleans(),
}


@given(
    randoms,
    st.fixed_dictionaries(
        gemv_sizes | {"k": multiples(8, 1200), "dtype": st.sampled_from(gemv.HALVES)},
        optional=gemv_options | {"out_dtype": floats},
    ),
)
def test_gemv(backend, random, parameters):
    assert_right(backend, "gemv", gemv.plain(random, **parameters))


@given(
    randoms,
    st.fixed_dictionaries(
        gemv_sizes
        | {"dtype": floats, "scale_dtype": floats, "group": multiples(32, 512) | multiples(128, 512)},
        optional=gemv_options | {"zeros": st.just(8), "perm": indices},
    ),
)
def test_gemv_int4(backend, random, parameters):
    assert_right(backend, "gemv_int4", gemv.int4(random, **parameters))


@given(
    randoms,
    st.fixed_dictionaries(
        gemv_sizes | {"dtype": floats | st.just(gemv.FP4)},
        optional=gemv_options | {"matrices": st.integers(1, 3), "alpha": st.just(()), "out_dtype": floats},
    ),
)
def test_fp4_gemv(backend, random, parameters):
    assert_right(backend, "fp4_gemv", gemv.fp4(random, **parameters))


@given(
    randoms, st.integers(1, 70), multiples(32, 800), multiples(32, 512), floats, floats, st.none() | indices
)
def test_dequantize_int4(backend, random, n, k, group, dtype, out_dtype, perm):
    args = quantize.int4(random, n, k=k, group=group, dtype=dtype, zeros=128, perm=perm, out_dtype=out_dtype)
    assert_right(backend, "dequantize_int4", args)


@given(randoms, st.integers(1, 70), multiples(32, 800), floats, st.integers(0, 20))
def test_quantize_fp4_and_back(backend, random, batch, k, dtype, spread):
    args = quantize.activations(random, batch, k, dtype, global_scale=(), spread=spread)
    codes, scales = assert_right(backend, "quantize_fp4", args)
    back = {"weight": codes, "weight_scales": scales, "alpha": 1 / args["global_scale"], "out_dtype": dtype}
    assert_right(backend, "dequantize_fp4", back)


@given(randoms, st.integers(1, 100) | st.integers(1, 30000), floats)
def test_argmax_is_torchs_in_any_order_of_rows(backend, random, columns, dtype):
    logits = sampling.awkward_logits(random, columns, dtype)["logits"]
    order = random.permutation(len(logits))[:6]
    assert_same_bits(backend.argmax(logits[order]), logits.argmax(dim=1)[order].int())
