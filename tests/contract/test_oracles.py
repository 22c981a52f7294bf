"""The judges are judged: the references agree with independent formulas, and the bounds catch faults."""

import math

import pytest
import torch
import torch.nn.functional as F

import decodeops
from cases import activation, attention_inputs, gemv, norm, rope, speculative
from cases.attention import DTYPES, dtypes_name
from decodeops import reference
from oracles import expectations
from oracles.expected import Expected, roundoff
from support.marks import each_float
from support.planted import assert_caught
from support.registry import run
from support.tensors import BF16, E4M3, F16, F32, Copier, Random, short_name

each_cache = pytest.mark.parametrize(("dtype", "cache"), DTYPES, ids=[dtypes_name(*pair) for pair in DTYPES])


def test_attention_is_torchs_under_an_explicit_mask():
    random, length, new, window = Random(), 20, 4, 9
    q, k, v = (random.normal(shape).double() for shape in [(new, 6, 8), (1, length, 2, 8), (1, length, 2, 8)])
    slopes = random.uniform((6,))
    options = {"q_indptr": torch.tensor([0, new]), "max_q_len": new, "window": window, "alibi_slopes": slopes}
    out, _ = reference.flash_decode(q, k, v, **options)

    distance = torch.arange(length - new, length)[:, None] - torch.arange(length)
    bias = (-slopes.double()[:, None, None] * distance).masked_fill(
        (distance < 0) | (distance >= window), -math.inf
    )
    heads_first = (tensor.transpose(1, 2) for tensor in (q[None], k, v))
    expected = F.scaled_dot_product_attention(*heads_first, attn_mask=bias, enable_gqa=True)
    torch.testing.assert_close(out, expected[0].transpose(0, 1))


def test_attention_options_apply_in_order():
    one = torch.ones(1)
    q, k, v = (
        torch.ones(1, 1, 8),
        torch.ones(1, 2, 8),
        torch.tensor([1.0, 2.0]).repeat_interleave(8).view(1, 2, 8),
    )
    options = {"k_scale": 3 * one, "v_scale": 5 * one, "soft_cap": 4.0, "alibi_slopes": one, "sinks": 2 * one}
    out, lse = reference.flash_decode(q, k, v, sm_scale=0.25, lse_base2=True, **options)

    logit = 4 * math.tanh(0.25 * 8 * 3 / 4)
    older, newer, sink = math.exp(logit - 1), math.exp(logit), math.exp(2)
    assert out[0, 0, 0].item() == pytest.approx(5 * (older + 2 * newer) / (older + newer + sink))
    assert lse.item() == pytest.approx(math.log2(older + newer + sink))


def test_a_tree_node_is_the_last_token_of_its_own_path():
    args = attention_inputs.decode(
        Random(), [30], table="dense", dtype=F32, q_lens=[9], mask="tree", alibi=True
    )
    out, lse = reference.flash_decode(**args, window=5)
    for node, ancestors in enumerate(args["tree_mask"]):
        path = torch.cat([torch.arange(21), 21 + ancestors.nonzero()[:, 0]])
        keys = args["k"][:, path], args["v"][:, path]
        alone = reference.flash_decode(args["q"][[node]], *keys, window=5, alibi_slopes=args["alibi_slopes"])
        torch.testing.assert_close((out[[node]], lse[[node]]), alone)


@each_cache
@pytest.mark.parametrize(("length", "result"), [(100, 0), (4000, 1)], ids=["out", "lse"])
def test_a_dropped_key_is_caught(dtype, cache, length, result):
    args = attention_inputs.decode(Random(), [length], dtype=dtype, cache=cache)
    args["sm_scale"] = 0.03  # Flat enough for the last key to weigh about as much as any other
    assert_caught("gqa_paged_decode", args, {"seq_lens": args["seq_lens"] - 1}, result)


@each_cache
def test_a_wrong_page_of_values_is_caught(dtype, cache):
    args = attention_inputs.decode(Random(), [1024], dtype=dtype, cache=cache)
    first, second = args["kv_indices"][0, :2]
    v_cache = args["v_cache"].clone()
    v_cache[first] = v_cache[second]
    assert_caught("gqa_paged_decode", args, {"v_cache": v_cache})


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_fp32_attention_at_tf32_precision_is_caught(name):
    args = attention_inputs.decode(Random(), [50], table="dense", dtype=F32)
    assert_caught("flash_decode", args, {name: args[name].half().float()})


def test_fp16_queries_at_bf16_precision_are_caught():
    args = attention_inputs.decode(Random(), [500], table="dense", dtype=F16, cache=E4M3)
    assert_caught("flash_decode", args, {"q": args["q"].bfloat16().half()}, result=1)


@each_float
@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_merge_faults_are_caught(dtype, result):
    assert_caught(
        "merge_state", attention_inputs.two_states(Random(), dtype=dtype), {"lse_base2": True}, result
    )
    args = attention_inputs.states(Random(), parts=33, dtype=dtype)
    assert_caught("merge_states", args, {"v": args["v"][:, :-1], "s": args["s"][:, :-1]}, result)


def test_a_cache_write_that_rounds_twice_is_caught():
    args = attention_inputs.append(Random(), dtype=F16, cache=E4M3)
    assert_caught("append_kv", args, {"k": args["k"].to(BF16).to(F16)})


@each_float
@pytest.mark.parametrize(("op", "make"), [("gemv_int4", gemv.int4), ("fp4_gemv", gemv.fp4)])
def test_a_dropped_column_is_caught(op, make, dtype):
    args = make(Random(), k=16384, dtype=dtype)
    assert_caught(op, args, {"x": args["x"].index_fill(1, torch.tensor(-1), 0)})


@pytest.mark.parametrize("dtype", gemv.HALVES, ids=short_name)
def test_a_dropped_16_bit_column_is_caught(dtype):
    args = gemv.plain(Random(), k=16384, dtype=dtype)
    assert_caught("gemv", args, {"x": args["x"].index_fill(1, torch.tensor(-1), 0)})


def test_a_dropped_fp4_column_is_caught():
    args = gemv.fp4(Random(), k=16384, dtype=gemv.FP4)
    args["x"][0, -1] = 0x22
    assert_caught("fp4_gemv", args, {"x": args["x"].index_fill(1, torch.tensor(-1), 0x02)})


@pytest.mark.parametrize(("op", "make"), [("gemv_int4", gemv.int4), ("fp4_gemv", gemv.fp4)])
def test_lost_activation_bits_are_caught(op, make):
    args = make(Random(), batch=16, dtype=F32, outlier=2**20)
    x = args["x"]
    high = x.bfloat16().float()
    assert_caught(op, args, {"x": high + (x - high).bfloat16()})  # Two bf16 terms where three are needed
    step = x.abs().amax(dim=1, keepdim=True) / 2**23
    assert_caught(op, args, {"x": (x / step).round() * step})  # 24-bit fixed point


@pytest.mark.parametrize("dtype", gemv.HALVES, ids=short_name)
@pytest.mark.parametrize("op", gemv.MAKERS)
def test_faults_in_fusions_are_caught(op, dtype):
    def args(*fusions):
        return gemv.fused(op, Random(), fusions, batch=16, dtype=dtype, bias=dtype)

    normed, gated, added = args("norm"), args("gated"), args("residual")
    assert_caught(op, normed, {"norm_eps": 1e-6})
    assert_caught(op, normed, {"norm_weight": normed["norm_weight"].float() * (1 + roundoff(dtype) / 2)})
    assert_caught(op, gated, {"bias": gated["bias"].view(-1, 2).flip(1).flatten()})
    assert_caught(op, added, {"residual": added["residual"].roll(1, dims=0)})

    added["residual"] = -run(decodeops, op, args())[0]  # Rounding before the sum would leave nothing
    with pytest.raises(AssertionError, match="elements are wrong"):
        expectations(op, added)[0].check(torch.zeros_like(added["residual"]))


@pytest.mark.parametrize("op", gemv.MAKERS)
def test_faults_in_activations_are_caught(op):
    def args(name):
        return gemv.fused(op, Random(), (), k=32, batch=16, bias=F32, out_dtype=F32, **gemv.ACTIVATIONS[name])

    for name in ("gelu-stacked", "gelu-ungated"):
        assert_caught(op, args(name), {"activation": "gelu_tanh"})
    assert_caught(op, args("gelu-stacked"), {"gate_layout": None})
    assert_caught(op, args("swiglu_oai"), {"activation": "silu"})
    assert_caught(op, args("swiglu_oai"), {"gate_limit": 0.701})


def test_norms_and_activations_are_torchs():
    x, weight = Random().normal((2, 3, 64)).double(), Random(1).normal((64,)).double()
    gate, up = x.chunk(2, dim=-1)
    torch.testing.assert_close(reference.rmsnorm(x, weight, 0.1), F.rms_norm(x, (64,), weight, 0.1))
    torch.testing.assert_close(reference.silu_and_mul(x), F.silu(gate) * up)
    torch.testing.assert_close(reference.gelu_and_mul(x), F.gelu(gate) * up)
    torch.testing.assert_close(reference.gelu_and_mul(x, tanh=True), F.gelu(gate, approximate="tanh") * up)


def test_rope_is_a_complex_product():
    args = rope.rope(Random(), heads=(3, 0), dtype=torch.float64, interleaved=True)
    turns = torch.complex(*args["cos_sin"][args["positions"], None].chunk(2, dim=-1))
    expected = torch.view_as_complex(args["q"].unflatten(-1, (-1, 2))) * turns
    reference.rope(**args)
    torch.testing.assert_close(args["q"], torch.view_as_real(expected).flatten(-2))


@each_float
@pytest.mark.parametrize(("op", "make"), norm.MAKERS.items(), ids=norm.MAKERS)
def test_norm_faults_are_caught(op, make, dtype):
    def args():
        return make(Random(), dtype=dtype, weight_dtype=F32, size=0.01)

    assert_caught(op, args(), {"eps": 1e-5})
    assert_caught(
        op, args(), {"weight": args()["weight"].bfloat16() if dtype != BF16 else args()["weight"] * 1.01}
    )


@each_float
def test_the_wrong_gelu_is_caught(dtype):
    assert_caught("gelu_and_mul", activation.gates(Random(), dtype=dtype), {"tanh": True})


def test_fp32_gates_at_fp16_precision_are_caught():
    args = activation.gates(Random(), dtype=F32)
    assert_caught("silu_and_mul", args, {"x": args["x"].half().float()})


@each_float
@pytest.mark.parametrize(("op", "make"), [("rope", rope.rope), ("rope_append_kv", rope.rope_append)])
@pytest.mark.parametrize("result", [0, 1], ids=["q", "k"])
def test_angles_at_bf16_precision_are_caught(op, make, dtype, result):
    args = make(Random(), dtype=dtype)
    assert_caught(op, args, {"cos_sin": args["cos_sin"].bfloat16()}, result)


def test_a_key_in_the_wrong_fp8_slot_or_without_its_norm_is_caught():
    args = rope.rope_append(Random(), cache=E4M3, norms="k")
    assert_caught("rope_append_kv", Copier("cpu")(args), {"slots": args["slots"].roll(1)}, result=1)
    assert_caught("rope_append_kv", args, {"k_norm": None}, result=1)


def test_a_match_that_is_one_token_short_is_caught():
    assert_caught("find_candidate_draft", speculative.histories(Random()), {"ngram": 2})


def test_the_last_of_tied_logits_is_caught():
    assert_caught("argmax", {"logits": torch.tensor([1.0, 1.0])}, {"logits": torch.tensor([1.0, 2.0])})


@each_float
def test_a_token_too_many_or_a_sum_that_lacks_one_is_caught(dtype):
    args = {"probs": Random().uniform((2, 1000), dtype=dtype), "top_k": torch.tensor(20)}
    assert_caught("renorm_probs", args, {"top_k": torch.tensor(21)})
    expected = expectations("renorm_probs", args)[0]
    with pytest.raises(AssertionError, match="elements are wrong"):
        expected.check((expected.value * 20 / 19).to(dtype))


@pytest.mark.parametrize(
    ("value", "result"),
    [(1, math.nan), (1, math.inf), (math.nan, 1), (-math.inf, -3e38), (-math.inf, math.inf)],
)
def test_non_finite_mismatches_are_caught(value, result):
    with pytest.raises(AssertionError, match="elements are wrong"):
        Expected("out", torch.tensor([value]), F32, torch.tensor([math.inf])).check(
            torch.tensor([result], dtype=F32)
        )
