"""Contract, point 7: a bad index on the device spoils its own row, with NaN, and nothing else."""

import pytest
import torch

from cases import attention_inputs, gemv
from oracles import assert_right, assert_spoils
from support.marks import FAR_OUT, each_far_index, either_mode
from support.tensors import Random

LENGTHS = [40, 700, 17]


def op_for(args):
    return "flash_decode" if "k" in args else "gqa_paged_decode"


@either_mode
@each_far_index
@pytest.mark.parametrize("table", ["dense", "block", "flat"])
def test_an_impossible_length(backend, table, index, value, batch_invariant):
    args = attention_inputs.decode(
        Random(), LENGTHS, table=table, index=index, batch_invariant=batch_invariant
    )
    args["seq_lens"][1] = value
    assert_spoils(backend, op_for(args), args, [1])


@pytest.mark.parametrize("table", ["dense", "block", "flat"])
def test_a_length_one_past_its_pages(backend, table):
    args = attention_inputs.decode(Random(), [16, 16, 3], table=table, sinks=True, q_lens=[1, 2, 1])
    args["seq_lens"][1] = 17
    assert_spoils(backend, op_for(args), args, [1, 2])


def test_a_length_too_large_for_its_batch(backend):
    """Among 2^14 requests the limit is 2^20 tokens. One token stands for all of a request's keys."""
    requests, limit = 2**14, 2**20
    q = torch.ones(2, 1, 8, dtype=torch.float16)
    cache = q[:1, None].expand(requests, limit + 1, 1, 8)
    seq_lens = torch.tensor([limit, limit + 1] + [0] * (requests - 2))
    q_indptr = torch.arange(requests + 1).clamp(max=2)
    out, lse = backend.flash_decode(q, cache, cache, seq_lens, q_indptr=q_indptr, window=4)
    assert out[0].eq(1).all()
    assert out[1].isnan().all()
    assert lse.isnan().tolist() == [[False], [True]]


@each_far_index
def test_an_impossible_start(backend, index, value):
    args = attention_inputs.decode(Random(), [40, 70, 17], table="dense", index=index, starts=[1, 2, 3])
    args["seq_starts"][1] = value
    if 0 <= value < 2**31:  # Then all its keys are padding
        assert assert_right(backend, "flash_decode", args)[0][1].eq(0).all()
    else:
        assert_spoils(backend, "flash_decode", args, [1])


def test_entries_past_the_length_are_not_followed(backend):
    args = attention_inputs.decode(Random(), [16], width=2)
    assert args["kv_indices"][0, 1] == -1
    assert_spoils(backend, op_for(args), args, [])


@either_mode
@each_far_index
@pytest.mark.parametrize(("request_", "entry"), [(0, 0), (1, 0), (1, 20), (1, 43), (2, 1)])
def test_a_page_far_out_of_range(backend, index, value, request_, entry, batch_invariant):
    args = attention_inputs.decode(
        Random(), LENGTHS, heads=(2, 1), index=index, batch_invariant=batch_invariant
    )
    args["kv_indices"][request_, entry] = value
    assert_spoils(backend, op_for(args), args, [request_])


@pytest.mark.parametrize("options", [{}, {"soft_cap": 5.0}, {"sinks": True}, {"q_lens": [1, 1, 1]}], ids=str)
def test_the_page_after_the_last(backend, options):
    args = attention_inputs.decode(Random(), [40, 70, 17], table="flat", page_size=1, **options)
    args["kv_indices"][50] = len(args["k_cache"])
    assert_spoils(backend, op_for(args), args, [1])


def test_a_cache_of_no_pages(backend):
    args = attention_inputs.decode(Random(), [5, 0])
    args |= {name: args[name][:0].clone() for name in ("k_cache", "v_cache")}
    args["kv_indices"].zero_()
    assert_spoils(backend, op_for(args), args, [0])


@either_mode
@pytest.mark.parametrize(
    ("kv_indptr", "tokens"),
    [([-1, 3, 47, 49], [0]), ([0, 3, 47, 50], [2]), ([0, 3, 47, 46], [2]), ([0, 2**32 + 3, 47, 49], [0, 1])],
    ids=["negative", "past-the-end", "decreasing", "high-word"],
)
def test_a_bad_page_range(backend, kv_indptr, tokens, batch_invariant):
    args = attention_inputs.decode(Random(), LENGTHS, table="flat", batch_invariant=batch_invariant)
    assert_spoils(backend, op_for(args), args | {"kv_indptr": torch.tensor(kv_indptr)}, tokens)


@either_mode
@pytest.mark.parametrize(
    ("q_indptr", "tokens"),
    [
        ([0, 1, 4, 6], [1, 2, 3]),
        ([-1, 1, 3, 5], [0]),
        ([1, 3, 5, 7], [5]),
        ([0, 2, 4, 2**32 + 6], [4, 5]),
        ([2, 3, 3, 5], []),
    ],
    ids=["too-long", "before-q", "past-q", "high-word", "unowned"],
)
def test_a_bad_token_range(backend, q_indptr, tokens, batch_invariant):
    args = attention_inputs.decode(Random(), LENGTHS, q_lens=[2, 2, 2], batch_invariant=batch_invariant)
    assert_spoils(backend, op_for(args), args | {"q_indptr": torch.tensor(q_indptr)}, tokens)


def test_token_ranges_that_end_in_padding(backend):
    args = attention_inputs.decode(Random(), LENGTHS, q_lens=[2, 2, 2])
    expected = backend.gqa_paged_decode(**args | {"q_indptr": torch.tensor([0, 2, 4, 4])})
    results = backend.gqa_paged_decode(**args | {"q_indptr": torch.tensor([0, 2, 4, 0])})
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize(("index", "value"), [*FAR_OUT, (torch.int64, 512)], ids=str)
def test_a_permutation_entry_out_of_range(backend, index, value):
    args = gemv.int4(Random(), k=512, batch=3, perm=index)
    args["x_perm"][77] = value
    (out,) = assert_right(backend, "gemv_int4", args)
    assert out.isnan().all()


@each_far_index
def test_a_slot_out_of_range_is_skipped(backend, index, value):
    args = attention_inputs.append(Random(), index=index)
    args["slots"].fill_(value)
    before = args["k_cache"].clone()
    assert_right(backend, "append_kv", args)
    assert torch.equal(args["k_cache"], before)
