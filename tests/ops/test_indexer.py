"""Known answers, hard inputs and bad indices of the ops that prepare sparse latent attention."""

import math

import pytest
import torch

from cases import indexer
from decodeops.reference.indexer import BAD_SLOT, unpack_latents
from oracles import assert_right
from support.marks import each_far_index
from support.planted import assert_caught
from support.refusals import assert_refused
from support.tensors import BF16, E4M3, F32, Copier, Random


def test_a_packed_row_has_codes_then_scales_then_the_rotary_part(backend):
    cache, sizes = torch.zeros(2, 3, 656, dtype=torch.uint8), torch.tensor([1.0, 2.0, 0.25, 3.0])
    x, rope = (448 * sizes).repeat_interleave(128)[None], torch.arange(64.0)[None]
    backend.append_latent(cache, x, rope, torch.tensor([4]))
    row = cache[1, 1].clone()
    assert row[:512].view(E4M3).float().eq(448).all()
    assert row[512:528].view(F32).equal(sizes)
    assert row[528:].view(BF16).equal(rope[0].to(BF16))
    assert unpack_latents(row).equal(torch.cat([x, rope], dim=1)[0].to(BF16))
    assert cache.count_nonzero() == row.count_nonzero()


def test_an_indexers_page_has_all_its_codes_first(backend):
    cache = torch.zeros(2, 64 * 132, dtype=torch.uint8)
    backend.append_latent(
        cache, torch.full((1, 128), -3 * 448.0), None, torch.tensor([69]), power_of_two=True
    )
    assert cache[1, :8192].view(64, 128)[5].view(E4M3).float().eq(-320).all()  # -336 rounds to even
    assert cache[1, 8192:].view(F32)[5] == 4
    assert cache.count_nonzero() == 128 + 2


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_group(backend, value):
    args = indexer.append(Random(), batch=1)
    args["x"][0, 200] = value
    backend.append_latent(**args)
    row = unpack_latents(args["cache"].flatten(0, 1)[args["slots"][0]])
    assert row.isnan().equal(torch.arange(576) // 128 == 1)


@each_far_index
@pytest.mark.parametrize("layout", indexer.LAYOUTS)
def test_a_slot_out_of_range_is_skipped(backend, layout, index, value):
    args = indexer.append(Random(), batch=2, layout=layout, index=index)
    args["slots"][0], args["slots"][1] = value, 32
    backend.append_latent(**args)
    assert args["cache"].view(torch.uint8).eq(0xFF).all()


def test_scores_are_a_weighted_sum_of_rectified_products(backend):
    random, cache = Random(), torch.zeros(3, 16 * 132, dtype=torch.uint8)
    keys, q = random.integers((20, 128), -3, 4).float(), random.integers((1, 3, 128), -2, 3).float()
    backend.append_latent(cache, keys, None, torch.arange(32, 52) % 48, power_of_two=True)
    logits, weights = torch.full((1, 22), 7.0), torch.tensor([[1.0, -2.0, 0.5]])
    backend.indexer_logits(logits, q.to(E4M3), weights, cache, torch.tensor([[2, 0]]), torch.tensor([20]))
    assert logits[0].tolist() == [*((keys @ q[0].T).relu() @ weights[0]).tolist(), 7, 7]


@pytest.mark.parametrize("fault", ["a head", "a page"])
def test_faults_in_scores_are_caught(fault):
    args = indexer.scores(Random(), [100])
    faults = {"weights": args["weights"].index_fill(1, torch.tensor(63), 0)}
    assert_caught(
        "indexer_logits", args, faults if fault == "a head" else {"cache": args["cache"].roll(1, 0)}
    )


@each_far_index
def test_a_bad_page_or_length_spoils_only_its_own(backend, index, value):
    args = indexer.scores(Random(), [40, 40, 40], heads=2, page_size=16, index=index)
    args["block_table"][0, 1] = args["seq_lens"][1] = value
    (logits,) = assert_right(backend, "indexer_logits", args)
    assert logits.isnan().sum(dim=1).tolist() == [16, 43, 0]

    table = {name: args[name] for name in ("block_table", "seq_lens")}
    (slots,) = assert_right(backend, "topk_indices", {"logits": logits, "k": 20, "page_size": 16} | table)
    assert slots.eq(BAD_SLOT).sum(dim=1).tolist() == [16, 20, 0]


def test_a_length_past_the_table_is_bad(backend):
    args = indexer.scores(Random(), [32, 33], heads=2, page_size=16)
    args["block_table"] = args["block_table"][:, :2]
    (logits,) = assert_right(backend, "indexer_logits", args)
    assert logits.isnan().sum(dim=1).tolist() == [0, 36]


def test_the_lowest_index_wins_ties_and_nan_counts_as_infinity(backend):
    logits = torch.tensor([[-math.inf, -0.0, math.inf, 0.0, math.nan, -math.inf, 0.0]])
    chosen = [backend.topk_indices(logits, k)[0].tolist() for k in (1, 2, 4, 6, 8)]
    assert chosen == [[2], [2, 4], [1, 2, 3, 4], [0, 1, 2, 3, 4, 6], [*range(7), -1]]


HARD_ROWS = {
    "masked": lambda x: x.where(x > 1, -math.inf),
    "all-masked": lambda x: torch.full_like(x, -math.inf),
    "all-nan": lambda x: x * math.nan,
    "an-outlier": lambda x: x.index_fill(1, torch.tensor(7), 3e38),
    "both-ends": lambda x: (x * 1e38).clamp(-3.4e38, 3.4e38),
    "subnormal": lambda x: x * 1e-44,
    "neighbours": lambda x: 1 + x.round() * 2**-23,
    "rising": lambda x: x.sort().values,
    "long-tails": lambda x: x**9,
    "far-from-zero": lambda x: x + 1e5,
    "mostly-zero": lambda x: x.where(x.abs() > 2.7, 0),
}


@pytest.mark.parametrize("change", HARD_ROWS.values(), ids=HARD_ROWS)
@pytest.mark.parametrize(("length", "k"), [(3001, 3), (3001, 1200), (3001, 2999), (17001, 2048)])
def test_hard_rows(backend, change, length, k):
    assert_right(backend, "topk_indices", {"logits": change(Random().normal((1, length))), "k": k})


def test_the_chosen_values_are_torchs(backend):
    logits = Random().normal((2, 3000))
    chosen = logits.gather(1, backend.topk_indices(logits, 2048).long())
    assert chosen.sort(descending=True).values.equal(logits.topk(2048).values)


def test_a_token_does_not_feel_the_rest_of_the_batch(backend):
    args = indexer.scores(Random(), [700, 90, 300], heads=8)
    alone = {name: value if name == "cache" else value[2:] for name, value in Copier("cpu")(args).items()}
    backend.indexer_logits(**args)
    backend.indexer_logits(**alone)
    assert alone["logits"].equal(args["logits"][2:])


@pytest.mark.parametrize("lengths", [[200, 3], [0, 130], [-1, 70], [70, 999]])
def test_drafts_that_share_their_keys_get_the_bits_of_separate_requests(backend, lengths):
    args = indexer.scores(Random(), [200], heads=8, drafts=2)
    args["seq_lens"] = torch.tensor(lengths)
    apart = Copier("cpu")(args) | {"block_table": args["block_table"].repeat(2, 1)}
    backend.indexer_logits(**args)
    backend.indexer_logits(**apart)
    torch.testing.assert_close(args["logits"], apart["logits"], rtol=0, atol=0, equal_nan=True)


def test_the_engines_three_dimensional_cache_is_refused_with_the_layout(backend):
    args = indexer.scores(Random(), [5])
    message = assert_refused(
        backend, "indexer_logits", args | {"cache": args["cache"].view(-1, 64, 132)}, "cache"
    )
    assert "page_size * 132" in message
