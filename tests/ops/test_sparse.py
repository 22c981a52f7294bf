"""Sparse attention: its meaning, its edges, bad indices and refusals."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import decodeops
from cases import BY_NAME, sparse
from decodeops import reference
from oracles import assert_matches, assert_right, assert_spoils, expectations
from support.graphs import capture
from support.marks import each_far_index
from support.planted import assert_caught
from support.refusals import assert_refused
from support.tensors import BF16, F16, F32, Random, assert_same_bits, short_name

each_dtype = pytest.mark.parametrize("dtype", [F16, BF16], ids=short_name)
each_mode = pytest.mark.parametrize("causal", [True, False], ids=["causal", "chunk"])
SMALL = {"heads": (1, 1), "head_size": 8}


def dense_mask(lists, q_len, kv_len):
    """How often each key is listed for each query of the first request: [heads, q_len, kv_len]."""
    block_count, block_offset, column_count, column_index = (tensor[0].cpu() for tensor in lists)
    mask = torch.zeros(*block_count.shape, kv_len, dtype=torch.int32)
    for at in product(*map(range, block_count.shape)):
        for offset in block_offset[at][: block_count[at]]:
            mask[at][offset : offset + 64] += 1
        for column in column_index[at][: column_count[at]]:
            mask[at][column] += 1
    return mask.repeat_interleave(64, dim=1)[:, :q_len]


def one_group(blocks=(), columns=()):
    lists = [torch.tensor([[[x]]], dtype=torch.int32) for x in (len(blocks), blocks, len(columns), columns)]
    return dict(zip(sparse.LISTS, lists, strict=True))


@each_mode
@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 300), (100, 700), (200, 90)])
def test_the_lists_hold_every_chosen_key_once(backend, q_len, kv_len, causal):
    args = sparse.pattern(Random(), [(q_len, kv_len)], slashes=6, causal=causal)
    mask = dense_mask(backend.vertical_slash_indices(**args), q_len, kv_len)
    distance = torch.arange(q_len)[:, None] + kv_len - q_len * causal - torch.arange(kv_len)
    assert mask.max() == 1
    for listed, verticals, slashes in zip(mask, args["verticals"][0], args["slashes"][0], strict=True):
        chosen = torch.isin(distance, slashes) | torch.isin(torch.arange(kv_len), verticals)
        assert listed[chosen & (distance >= 0)].all()


@each_mode
def test_it_equals_masked_dense_attention(backend, causal):
    q_len, kv_len = (1000, 3000) if backend.name == "cuda" else (70, 200)
    args = sparse.attention(Random(), [(q_len, kv_len)], (4, 2), 32, F16, alibi="head", causal=causal)
    distance = torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)
    hidden = (dense_mask([args[name] for name in sparse.LISTS], q_len, kv_len) == 0) | (
        causal & (distance < 0)
    )
    bias = (-args["alibi_slopes"].double()[:, None, None] * distance.abs()).masked_fill(hidden, -math.inf)
    q, k, v = (args[name].double().transpose(1, 2) for name in "qkv")
    logits = q @ k.repeat_interleave(2, dim=1).mT / math.sqrt(32) + bias

    out, lse = expectations("sparse_attention", args)  # For their bounds
    out.value = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, enable_gqa=True).transpose(1, 2)
    lse.value = logits.logsumexp(dim=3).mT
    assert_matches(backend.sparse_attention(**args), (out, lse))


def test_options_apply_in_order(backend):
    q, k = torch.ones(1, 1, 1, 8, dtype=F16), torch.ones(1, 2, 1, 8, dtype=F16)
    options = {"sm_scale": 0.25, "soft_cap": 4.0, "alibi_slopes": torch.ones(1), "lse_base2": True}
    _, lse = backend.sparse_attention(q, k, k, **one_group(blocks=[0]), **options)
    logit = 4 * math.tanh(0.25 * 8 / 4)
    assert lse.item() == pytest.approx(math.log2(math.exp(logit - 1) + math.exp(logit)))


def test_lists_may_be_in_any_order_and_a_repeated_key_counts_again(backend):
    q, v = torch.zeros(1, 1, 1, 8, dtype=F16), torch.zeros(1, 200, 1, 8, dtype=F16)
    v[0, 70] = 131
    out, lse = backend.sparse_attention(q, v, v, **one_group(blocks=[100, 10], columns=[70, 3, 70]))
    assert out.eq(3).all()
    assert lse.item() == pytest.approx(math.log(131))


def test_a_query_with_no_keys_gives_0_and_minus_infinity(backend):
    q = Random().normal((1, 10, 1, 8), BF16)
    for lists, empty in (one_group(), 10), (one_group(columns=[6]), 6):
        out, lse = backend.sparse_attention(q, q, q, **lists)
        assert out[0, :empty].eq(0).all()
        assert lse[0, :empty].isneginf().all()
        assert out[0, empty:].eq(q[0, 6]).all()


def test_keys_that_are_not_listed_may_be_nan(backend):
    args = sparse.attention(Random(), [(50, 600)], **SMALL)
    expected = backend.sparse_attention(**args)
    unlisted = dense_mask([args[name] for name in sparse.LISTS], 1, 600)[0, 0] == 0
    assert unlisted.any()
    args["k"][0, unlisted] = args["v"][0, unlisted] = math.nan
    assert_same_bits(backend.sparse_attention(**args), expected)


@pytest.mark.parametrize(("name", "spoiled"), [("q", [5]), ("k", range(5, 10)), ("v", range(10))])
def test_nan_propagates(backend, name, spoiled):
    """A hidden key's value is multiplied by 0, as in masked dense attention."""
    args = {x: Random(x).normal((1, 10, 1, 8), BF16) for x in "qkv"} | one_group(blocks=[0])
    args[name][0, 5, 0, 0] = math.nan
    out, _ = assert_right(backend, "sparse_attention", args)
    assert out[0, :, 0, 0].isnan().nonzero().flatten().tolist() == list(spoiled)


def test_tiny_fp16_weights_still_count(backend):
    """Each is 2^-26 of the largest, which fp16 would round to 0."""
    q, k, v = torch.zeros(1, 1, 1, 8, dtype=F16), *torch.zeros(2, 1, 64, 1, 8, dtype=F16)
    q[..., 0], k[0, 0, 0, 0], v[0, 1:] = 1, 26, 2**15
    out, _ = backend.sparse_attention(q, k, v, **one_group(blocks=[0]), sm_scale=math.log(2))
    assert out[0, 0, 0, 0].item() == pytest.approx(63 * 2**-11, rel=2e-3)


def test_a_request_has_the_same_bits_packed_or_alone(backend):
    args = sparse.attention(Random(), [(9, 30), (70, 200)], packed=True, **SMALL)
    out, lse = backend.sparse_attention(**args)
    tokens = args["q"][None, 9:], args["k"][None, 31:231], args["v"][None, 31:231]
    alone = backend.sparse_attention(*tokens, *(args[name][1:] for name in sparse.LISTS))
    assert_same_bits(alone, (out[None, 9:], lse[None, 9:]))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_the_output_may_overwrite_an_input(backend, name):
    args = sparse.attention(Random(), [(70, 70)], **SMALL)
    expected, _ = backend.sparse_attention(**args)
    backend.sparse_attention_out(args[name], None, **args)
    assert_same_bits(args[name], expected)


@pytest.mark.parametrize("q_indptr", [[2, 5, 9], [4, 4, 4]], ids=["some-owned", "none-owned"])
def test_tokens_outside_every_request_are_empty(backend, q_indptr):
    args = sparse.attention(Random(), [(5, 9), (7, 9)], packed=True, **SMALL)
    out, lse = assert_right(backend, "sparse_attention", args | {"q_indptr": torch.tensor(q_indptr)})
    outside = [token for token in range(12) if not q_indptr[0] <= token < q_indptr[-1]]
    assert out[outside].eq(0).all()
    assert lse[outside].isneginf().all()


def test_sglangs_padding_is_ignored(backend):
    args = sparse.pattern(Random(), [(200, 200)])
    expected = backend.vertical_slash_indices(**args)
    args["verticals"] = F.pad(args["verticals"], (0, 5), value=2**31 - 1)
    args["slashes"] = F.pad(args["slashes"], (0, 5), value=-(2**31))
    padded = backend.vertical_slash_indices(**args)
    assert_same_bits([padded[0], padded[1][..., :-5], padded[2], padded[3][..., :-5]], expected)


def test_choices_that_miss_every_key_are_ignored(backend):
    """2^32 + 1 would be a good choice if only its low word were read."""
    far, length = torch.tensor([[[-(2**63), -1, 2**32 + 1, 2**63 - 1]]]), torch.tensor([100])
    lists = backend.vertical_slash_indices(far, far.flip(2), length, length, 100)
    assert not any(tensor.any() for tensor in lists)


def assert_breaks(backend, args, where):
    """The counts at `where` are -1, and no others."""
    lists = backend.vertical_slash_indices(**args)
    assert_same_bits(lists, reference.vertical_slash_indices(**args))
    expected = torch.zeros_like(lists[0], dtype=torch.bool)
    expected[where] = True
    assert torch.equal(lists[0] == -1, expected)
    assert torch.equal(lists[2] == -1, expected)


@pytest.mark.parametrize("name", ["verticals", "slashes"])
@pytest.mark.parametrize("place", [0, 31, 38])
def test_choices_out_of_order_break_their_head(backend, name, place):
    args = sparse.pattern(Random(), [(100, 90000)] * 2, slashes=40)
    args[name][1, 0, [place, place + 1]] = args[name][1, 0, [place + 1, place]]
    assert_breaks(backend, args, (1, 0))


@each_far_index
@pytest.mark.parametrize("name", ["q_lens", "kv_lens", "vertical_counts", "slash_counts"])
def test_an_impossible_length_or_count_breaks_its_lists(backend, name, index, value):
    args = sparse.pattern(Random(), [(100, 200)] * 2, counts=True, index=index)
    args[name][1] = value
    assert_breaks(backend, args, 1 if name.endswith("lens") else (slice(None), 1))


def two_requests(index=torch.int32):
    return sparse.attention(Random(), [(2, 9), (67, 300)], slashes=1, packed=True, index=index, **SMALL)


@each_far_index
@pytest.mark.parametrize("name", sparse.LISTS)
def test_a_bad_count_or_entry_spoils_its_group(backend, name, index, value):
    args = two_requests(index)
    args[name][1, 0, 1].view(-1)[0] = value
    assert_spoils(backend, "sparse_attention", args, range(66, 69))


@pytest.mark.parametrize(("name", "value"), list(zip(sparse.LISTS, (2, 300, 41, 300), strict=True)))
def test_one_past_the_end_spoils_its_group(backend, name, value):
    args = two_requests()
    args[name][1, 0, 0].view(-1)[0] = value
    assert_spoils(backend, "sparse_attention", args, range(2, 66))


@each_far_index
@pytest.mark.parametrize("name", ["q_indptr", "kv_indptr"])
def test_a_bad_range_spoils_its_request(backend, name, index, value):
    args = two_requests(index)
    args[name][2] = value
    assert_spoils(backend, "sparse_attention", args, range(2, 69))


def test_a_request_with_more_queries_than_its_lists_serve_is_spoiled(backend):
    args = two_requests()
    assert_spoils(
        backend,
        "sparse_attention",
        args | {name: args[name][:, :, :1] for name in sparse.LISTS},
        range(2, 69),
    )


@each_dtype
@pytest.mark.parametrize(("name", "result"), [("block_count", 0), ("column_count", 0), ("column_count", 1)])
def test_a_dropped_block_or_column_is_caught(dtype, name, result):
    args = sparse.attention(Random(), [(64, 400)], dtype=dtype, slashes=2)
    assert_caught("sparse_attention", args, {name: (args[name] - 1).clamp(min=0)}, result)


def test_fp16_at_bf16_precision_is_caught():
    args = sparse.attention(Random(), [(64, 400)], dtype=F16)
    assert_caught("sparse_attention", args, {"k": args["k"].bfloat16().half()}, result=1)


def tokens(heads=(2, 1), head_size=64, dtype=BF16):
    q, k = (
        torch.zeros(2, 20, heads[0], head_size, dtype=dtype),
        torch.zeros(2, 9, heads[1], head_size, dtype=dtype),
    )
    return {"q": q, "k": k, "v": k}


FIXED, PACKED = "sparse_attention_out-fixed", "sparse_attention-typical"
REFUSALS = {
    "fp32": (FIXED, "q", tokens(dtype=F32)),
    "head-size-12": (FIXED, "q", tokens(head_size=12)),
    "head-size-136": (FIXED, "q", tokens(head_size=136)),
    "7-heads-on-2": (FIXED, "q", tokens(heads=(7, 2))),
    "keys-of-one-request": (FIXED, "k", {"k": torch.zeros(1, 150, 1, 64, dtype=BF16)}),
    "a-group-too-many": (FIXED, "block_count", {"block_count": torch.zeros(2, 2, 2, dtype=torch.int32)}),
    "slopes-of-3-requests": (FIXED, "alibi_slopes", {"alibi_slopes": torch.zeros(3, 2)}),
    "broadcast-out": (FIXED, "out", {"out": torch.zeros(64, dtype=BF16).expand(2, 20, 2, 64)}),
    "nan-scale": (PACKED, "sm_scale", {"sm_scale": math.nan}),
    "soft-cap-0": (PACKED, "soft_cap", {"soft_cap": 0.0}),
    "q-indptr-alone": (PACKED, "kv_indptr", {"kv_indptr": None}),
    "kv-indptr-alone": (PACKED, "q_indptr", {"q_indptr": None}),
    "packed-without-indptrs": (PACKED, "q", {"q_indptr": None, "kv_indptr": None}),
    "max-q-len-minus-1": ("vertical_slash_indices-typical", "max_q_len", {"max_q_len": -1}),
}


@pytest.mark.parametrize(("name", "argument", "changes"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, name, argument, changes):
    case = BY_NAME[name]
    assert_refused(backend, case.op, case.args() | changes, f"{argument} must be")


@pytest.mark.cuda
def test_one_graph_serves_any_lengths():
    args = sparse.attention(Random(device="cuda"), [(1000, 2000)] * 2, head_size=128, packed=True)
    choices = sparse.pattern(Random(device="cuda"), [(1000, 2000)] * 2)

    def both_ops():
        lengths = {"q_lens": args["q_indptr"].diff(), "kv_lens": args["kv_indptr"].diff()}
        lists = dict(zip(sparse.LISTS, decodeops.vertical_slash_indices(**choices | lengths), strict=True))
        return args | lists, decodeops.sparse_attention(**args | lists)

    both_ops()
    graph, (inputs, results) = capture(both_ops)
    for q_indptr, kv_indptr in ([0, 1, 1], [1, 2, 9]), ([0, 700, 1700], [1, 3001, 4001]):
        args["q_indptr"].copy_(torch.tensor(q_indptr))
        args["kv_indptr"].copy_(torch.tensor(kv_indptr))
        graph.replay()
        assert_matches(results, expectations("sparse_attention", inputs))
        assert_same_bits(results, both_ops()[1])
