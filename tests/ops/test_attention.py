"""Inputs of the kinds that have broken other attention libraries, and the conventions of contract point 8."""

import math
from functools import partial
from itertools import pairwise, product

import pytest
import torch

import decodeops
from cases import attention_inputs
from cases.attention import DTYPES, dtypes_name
from cases.mla import latent
from decodeops import reference
from oracles import assert_matches, assert_right, expectations
from support.marks import either_mode
from support.tensors import BF16, E4M3, E5M2, F16, F32, FLOATS, Random, assert_same_bits, bits, short_name

D = 128
each_cache = pytest.mark.parametrize(("dtype", "cache"), DTYPES, ids=[dtypes_name(*pair) for pair in DTYPES])
each_mainloop = pytest.mark.parametrize("group", [2, 18], ids=["few-rows", "many-rows"])
FP8_PAIRS = [pair for pair in DTYPES if pair[0] != pair[1]]
each_fp8_cache = pytest.mark.parametrize(
    ("dtype", "cache"), FP8_PAIRS, ids=[dtypes_name(*pair) for pair in FP8_PAIRS]
)


def filled(value, *shape, dtype=BF16):
    return torch.full(shape, value, dtype=F32).to(dtype)


def state(value, lse):
    return filled(value, 1, 1, D), filled(lse, 1, 1, dtype=F32)


def every_code(dtype):
    return torch.arange(2 ** (8 * dtype.itemsize)).to(bits(torch.empty(0, dtype=dtype)).dtype).view(dtype)


@pytest.mark.parametrize("lse_base2", [False, True])
def test_three_zeros_and_a_one_merge_to_a_quarter(backend, lse_base2):
    q = filled(0, 1, 1, D)
    zeros = backend.flash_decode(q, filled(1, 1, 3, D), filled(0, 1, 3, D), lse_base2=lse_base2)
    one = backend.flash_decode(q, filled(1, 1, 1, D), filled(1, 1, 1, D), lse_base2=lse_base2)
    out, lse = backend.merge_state(*zeros, *one, lse_base2=lse_base2)
    assert out.eq(0.25).all()
    assert lse.item() == pytest.approx(2 if lse_base2 else math.log(4))


@pytest.mark.parametrize("infinity", [-math.inf, math.inf])
def test_an_empty_state_is_the_identity(backend, infinity):
    empty, full = state(math.nan, infinity), state(1, 0)
    assert_same_bits(backend.merge_state(*empty, *empty), state(0, -math.inf))
    assert_same_bits(backend.merge_state(*empty, *full), full)
    assert_same_bits(backend.merge_state(*full, *empty), full)


@pytest.mark.parametrize("other", [0, -math.inf, math.nan])
def test_a_nan_lse_propagates(backend, other):
    for a, b in [(math.nan, other), (other, math.nan)]:
        assert_same_bits(backend.merge_state(*state(1, a), *state(1, b)), state(math.nan, math.nan))


@each_cache
@pytest.mark.parametrize("length", [1, 15, 17, 129])
@pytest.mark.parametrize("garbage", [math.nan, 448.0])
@each_mainloop
def test_unused_slots_do_not_matter(backend, dtype, cache, length, garbage, group):
    def attend(unused):
        k, v = (filled(unused, 12 * 16, 1, D, dtype=cache) for _ in "kv")
        k[:length], v[:length] = Random().normal((length, 1, D), cache), filled(1, 1, dtype=cache)
        table = torch.arange(12)[None]
        pages = k.view(12, 16, 1, D), v.view(12, 16, 1, D)
        return backend.gqa_paged_decode(
            filled(0, 1, group, D, dtype=dtype), *pages, None, table, seq_lens=lengths
        )

    lengths = torch.tensor([length])
    out, lse = attend(garbage)
    assert_same_bits((out, lse), attend(0))
    torch.testing.assert_close(out, torch.ones_like(out))


def test_a_padding_row_is_empty_whatever_its_query(backend):
    args = attention_inputs.decode(Random(), [5, 5, 5, 0], head_size=D, width=131072 // 16)
    args["q"][3] = math.nan
    out, lse = assert_right(backend, "gqa_paged_decode", args)
    assert out[:3].isfinite().all()
    assert out[3].eq(0).all()
    assert lse[3].eq(-math.inf).all()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("length", [1, 3000])
def test_a_sink_counts_once(backend, length, batch_invariant):
    """The sink weighs as much as all the keys together, however they are split."""
    keys = filled(1, 1, length, D)
    sinks = torch.tensor([math.log(length)])
    out, lse = backend.flash_decode(
        filled(0, 1, 1, D), keys, keys, sinks=sinks, batch_invariant=batch_invariant
    )
    assert out.eq(0.5).all()
    assert lse.item() == pytest.approx(math.log(2 * length))


def test_extreme_sinks(backend):
    args = attention_inputs.decode(Random(), [700, 0, 3])
    args["sinks"] = torch.tensor([-math.inf, -1e4, 1e4, 0.5])
    _, lse = assert_right(backend, "gqa_paged_decode", args)
    torch.testing.assert_close(lse[1], args["sinks"])


@each_cache
@pytest.mark.parametrize("size", [2**-12, 30, 2**10])
@each_mainloop
def test_tiny_and_huge_logits(backend, dtype, cache, size, group):
    args = attention_inputs.decode(Random(), [600, 20], dtype=dtype, cache=cache, heads=(group, 1))
    assert_right(backend, "gqa_paged_decode", args | {"q": args["q"] * size})


@pytest.mark.parametrize("cache", [BF16, E4M3, E5M2], ids=short_name)
@pytest.mark.parametrize("power", [-40, 40])
@pytest.mark.parametrize("head_size", [64, 128])
@each_mainloop
def test_bf16_queries_outside_the_range_of_fp16(backend, cache, power, head_size, group):
    shape = {"heads": (group, 1), "head_size": head_size}
    args = attention_inputs.decode(Random(), [100], cache=cache, sm_scale=2.0**-power / 8, **shape)
    assert_right(backend, "gqa_paged_decode", args | {"q": args["q"] * 2.0**power})


@each_cache
@pytest.mark.parametrize("rising", [True, False], ids=["rising", "falling"])
@pytest.mark.parametrize("head_size", [64, 128])
@either_mode
def test_a_maximum_that_keeps_moving(backend, dtype, cache, rising, head_size, batch_invariant):
    shape = {"heads": (2, 1), "head_size": head_size}
    args = attention_inputs.decode(
        Random(), [600], dtype=dtype, cache=cache, batch_invariant=batch_invariant, **shape
    )
    args["alibi_slopes"] = torch.tensor([0.01, 2.0]) * (1 if rising else -1)
    assert_right(backend, "gqa_paged_decode", args)


@each_fp8_cache
@either_mode
def test_every_fp8_code_is_read(backend, dtype, cache, batch_invariant):
    codes = every_code(cache)
    codes = codes[codes.float().isfinite()]
    rows = codes[:, None, None].expand(-1, 1, 8).contiguous()  # A request for each code
    args = {"q": filled(1, len(codes), 1, 8, dtype=dtype), "k": rows, "v": rows, "sm_scale": 1 / 8}
    out, _ = assert_right(backend, "flash_decode", args | {"batch_invariant": batch_invariant})
    assert torch.equal(out[:, 0, 0], codes.to(dtype))


@each_fp8_cache
@pytest.mark.parametrize("scale", [None, 0.37])
def test_every_16_bit_value_is_quantised(backend, dtype, cache, scale):
    values = every_code(dtype).view(16, 8, 512)
    k_cache, v_cache = (torch.zeros(1, 16, 8, 512, dtype=cache) for _ in "kv")
    args = {"k_cache": k_cache, "v_cache": v_cache, "k": values, "v": values, "slots": torch.arange(16)}
    assert_right(backend, "append_kv", args | {"k_scale": scale and torch.tensor(scale)})
    stored = v_cache[0].float()
    assert stored[values == math.inf].item() == torch.finfo(cache).max
    assert torch.equal(stored.isnan(), values.isnan())


@pytest.mark.parametrize(("dtype", "cache"), [(BF16, BF16), (F32, F32), (BF16, E5M2), (F16, E4M3)], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("soft_cap", [None, 5.0])
@either_mode
def test_nan_in_a_live_input_reaches_its_heads_alone(backend, dtype, cache, name, soft_cap, batch_invariant):
    args = attention_inputs.decode(
        Random(),
        [9, 500],
        table="dense",
        dtype=dtype,
        cache=cache,
        soft_cap=soft_cap,
        batch_invariant=batch_invariant,
    )
    args[name][(1, 3, 5) if name == "q" else (1, 300, 1, 5)] = math.nan
    out, _ = assert_right(backend, "flash_decode", args)
    assert out[1, 3, 5].isnan()
    assert out[1, :2].isfinite().all()


@pytest.mark.parametrize("head_size", [8, 72, 136, 264])
@pytest.mark.parametrize("spoilt", [0, 1])
def test_heads_that_share_16_bytes_keep_their_nan_apart(backend, head_size, spoilt):
    shape = {"heads": (4, 2), "head_size": head_size, "cache": E4M3}
    args = attention_inputs.decode(Random(), [9, 300], table="dense", **shape)
    for name in "kv":
        args[name][:, :, spoilt] = math.nan
    out, _ = assert_right(backend, "flash_decode", args)
    assert out.unflatten(1, (2, 2))[:, 1 - spoilt].isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_infinity_in_a_live_value_propagates(backend, dtype):
    args = attention_inputs.decode(Random(), [9, 500], table="dense", dtype=dtype, sm_scale=0.01)
    args["v"][1, 300, 1, 5] = -math.inf
    out, _ = assert_right(backend, "flash_decode", args)
    assert out[1, 2:, 5].eq(-math.inf).all()


@each_mainloop
def test_nan_in_a_key_stays_behind_the_mask(backend, group):
    args = attention_inputs.decode(Random(), [40], table="dense", q_lens=[4], heads=(group, 1))
    args["k"][0, -1] = math.nan
    out, _ = assert_right(backend, "flash_decode", args)
    assert out[:3].isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("cuts", [[0, 96, 200], [0, 32, 32, 96, 200]], ids=["merge_state", "merge_states"])
def test_shared_prefix_attention_is_plain_attention(backend, dtype, cuts):
    """Parts of a prefix that three requests share are attended to once, as one request with more heads."""
    random = Random()
    q = random.normal((3, 4, 64), dtype)
    k, v = (random.normal((3, 200, 1, 64), dtype) for _ in "kv")
    k[1:, :96], v[1:, :96] = k[0, :96], v[0, :96]
    lengths = torch.tensor([200, 96, 130])

    parts = []
    for start, end in pairwise(cuts[:-1]):
        out, lse = backend.flash_decode(q.view(1, 12, 64), k[:1, start:end], v[:1, start:end])
        parts.append((out.view(3, 4, 64), lse.view(3, 4)))
    parts.append(backend.flash_decode(q, k[:, 96:], v[:, 96:], lengths - 96))
    if len(parts) == 2:
        merged = backend.merge_state(*parts[0], *parts[1])
    else:
        merged = backend.merge_states(*(torch.stack(column, dim=1) for column in zip(*parts, strict=True)))

    out, lse = expectations("flash_decode", {"q": q, "k": k, "v": v, "seq_lens": lengths})
    out.slack *= 1.5  # The parts are rounded to q's dtype before they are merged
    assert_matches(merged, (out, lse))


@pytest.mark.parametrize(("dtype", "cache"), [(BF16, BF16), (F16, F16), (BF16, E4M3), (E4M3, E4M3)], ids=str)
@pytest.mark.parametrize("is_latent", [False, True], ids=["heads", "latent"])
def test_the_size_of_a_block_changes_no_bit(backend, dtype, cache, is_latent):
    """A wider table and more tokens give a block more rows."""
    make = latent if is_latent else partial(attention_inputs.decode, head_size=128)
    attend = backend.mla_paged_decode if is_latent else backend.gqa_paged_decode
    shape = {"heads": 7 if is_latent else (7, 1), "q_lens": [9, 3], "spare_tokens": 200, "width": 512}
    args = make(Random(), [530, 70], dtype=dtype, cache=cache, sm_scale=0.4, batch_invariant=True, **shape)
    results = []
    for tokens, pages in product((12, 212) if backend.name == "cuda" else (12,), (34, 128, 512)):
        cut = {name: args[name][:tokens] for name in ("q", "q_rope") if name in args}
        results.append([x[:12] for x in attend(**args | cut | {"kv_indices": args["kv_indices"][:, :pages]})])
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("q_lens", [None, [5]], ids=["decode", "chunk"])
def test_left_padding_changes_no_bit(backend, q_lens):
    args = attention_inputs.decode(Random(), [600], table="dense", q_lens=q_lens, batch_invariant=True)
    padded = {name: torch.nn.functional.pad(args[name], (0, 0, 0, 0, 37, 0), value=math.nan) for name in "kv"}
    padded |= {"seq_lens": torch.tensor([637]), "seq_starts": torch.tensor([37])}
    assert_same_bits(backend.flash_decode(**args | padded), backend.flash_decode(**args))


@pytest.mark.cuda
def test_fp8_queries_retrieve_from_a_long_context():
    """Each head looks for one key among 128k. FP8 arithmetic must add little to the rounding of q itself."""
    random, length, heads = Random(device="cuda"), 2**17, 32
    k, v = (random.normal((1, length, 1, D), E4M3) for _ in "kv")
    needles = random.permutation(length)[:heads]
    q = (k.bfloat16()[:, needles, 0] + random.normal((1, heads, D), BF16) / 2).contiguous()

    def distance(queries):
        out, exact = (
            decodeops.flash_decode(queries, k, v)[0],
            reference.flash_decode(queries.double(), k, v)[0],
        )
        return ((out - exact).norm() / exact.norm()).item()

    exact, rounded = (decodeops.flash_decode(x, k, v)[0].float() for x in (q, q.to(E4M3)))
    errors = distance(q), distance(q.to(E4M3)), ((rounded - exact).norm() / exact.norm()).item()
    print("16-bit arithmetic, FP8 arithmetic, and that with the rounding of q:", errors)
    assert errors[0] < 2**-8 and errors[1] < 2**-7 and errors[1] < errors[2] / 8
