"""Sparse latent attention against dense attention, on bad slots, and after the indexer."""

import math

import pytest
import torch

from cases import indexer
from cases.sparse_mla import listed
from oracles import assert_spoils
from support.planted import assert_caught
from support.tensors import BF16, E4M3, Random, assert_same_bits

OP = "sparse_mla_decode"
each_layout = pytest.mark.parametrize("layout", indexer.ROWS)


@each_layout
@pytest.mark.parametrize(
    ("index", "value", "spoiled"),
    [
        (torch.int32, 48, [1]),  # The first past the cache
        (torch.int32, 2**31 - 1, [1]),
        (torch.int64, 2**31, [1]),
        (torch.int64, 2**32 + 1, [1]),
        (torch.int32, -(2**31), []),
        (torch.int64, -(2**32) + 1, []),
    ],
)
def test_a_slot_past_the_cache_is_nan_and_a_negative_one_is_none(backend, layout, index, value, spoiled):
    args = listed(Random(), k=9, layout=layout, index=index)
    args["slots"][1, 4] = value
    assert_spoils(backend, OP, args, spoiled)


def test_entries_past_the_count_are_not_followed_and_a_bad_count_is_nan(backend):
    args = listed(Random(), batch=3, k=9, counts=[5, 10, -1])
    args["slots"][0, 5:] = 2**31 - 1
    assert_spoils(backend, OP, args, [1, 2])


def test_a_padding_token_is_empty_whatever_its_query(backend):
    args = listed(Random(), k=9)
    args["q"][0], args["slots"][0] = math.nan, -1
    out, lse = backend.sparse_mla_decode(**args)
    assert out[0].eq(0).all()
    assert lse[0].isneginf().all()
    assert out[1].isfinite().all()


def test_faults_are_caught():
    args = listed(Random(), holes=0)
    assert_caught(OP, args, {"slots": args["slots"][:, 1:]})
    swapped = args["cache"].clone()
    swapped[..., 512:528] = swapped[..., 512:528].roll(4, dims=-1)
    assert_caught(OP, args, {"cache": swapped})


def test_a_token_does_not_feel_the_rest_of_the_batch(backend):
    args = listed(Random(), batch=3, k=130, batch_invariant=True)
    out, lse = backend.sparse_mla_decode(**args)
    alone = {name: args[name][2:] for name in ("q", "q_rope", "slots")}
    assert_same_bits(backend.sparse_mla_decode(**args | alone), (out[2:], lse[2:]))


@each_layout
def test_a_whole_step_is_dense_attention_under_the_indexers_mask(backend, layout):
    random, length, k, table = Random(), 90, 40, torch.tensor([[2, 0]])
    slots = torch.cat([128 + torch.arange(64), torch.arange(length - 64)])
    # Small whole numbers, which FP8 holds exactly under scales that are powers of two.
    keys, index_q, rows = (
        random.integers(shape, -3, 4).float() for shape in [(length, 128), (1, 4, 128), (length, 576)]
    )
    weights, q = random.normal((1, 4)), random.normal((1, 2, 576), BF16)
    key_cache, cache = indexer.empty_cache("indexer", 3, 64), indexer.empty_cache(layout, 3, 64)
    logits, lengths = torch.zeros(1, 128), torch.tensor([length])

    backend.append_latent(key_cache, keys, None, slots, power_of_two=True)
    backend.append_latent(cache, *rows.split([512, 64], dim=1), slots, power_of_two=True)
    backend.indexer_logits(logits, index_q.to(E4M3), weights, key_cache, table, lengths)
    chosen = backend.topk_indices(logits, k, lengths, block_table=table)
    out, _ = backend.sparse_mla_decode(*q.split([512, 64], dim=2), cache, chosen, 0.02)

    best = rows[((keys @ index_q[0].T).relu() @ weights[0]).topk(k).indices]
    expected = (0.02 * q.float() @ best.T).softmax(dim=-1) @ best[:, :512]
    torch.testing.assert_close(out.float(), expected, rtol=2**-8, atol=3 * 2**-8)
