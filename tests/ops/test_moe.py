"""The routing ops on inputs that are extreme, wrong or too large, and the faults that their bounds catch."""

import math

import pytest
import torch

from cases import BY_NAME, moe
from oracles import assert_right
from support.planted import assert_caught
from support.refusals import assert_refused
from support.tensors import BF16, E4M3, F16, F32, FLOATS, Random, assert_same_bits, short_name

INF, NAN = math.inf, math.nan
each_index = pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)


def far_indices(index):
    return [2**31 - 1, -(2**31), *[2**32, 2**32 + 1, -(2**32)] * (index == torch.int64)]


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("bias", [None, F32])
@pytest.mark.parametrize("groups", [1, 4])
def test_any_row_gives_valid_and_distinct_ids(backend, sigmoid, bias, groups):
    options = {"sigmoid": sigmoid, "bias": bias, "groups": groups, "renormalize": True}
    args = moe.logits(Random(), batch=7, experts=60, **options)
    logits = args["logits"]
    logits[0], logits[1], logits[2, :-1], logits[3] = NAN, -INF, -INF, INF
    logits[4, 17], logits[5, 31] = -NAN, INF
    weights, ids = assert_right(backend, "moe_route", args)
    assert all(len(set(row) & set(range(60))) == 8 for row in ids.tolist())
    assert ids[2, 0] == 59
    assert ids[4, 0] == (0 if bias and not sigmoid else 17)  # One NaN spoils every score of a softmax
    assert weights[[0, 4]].isnan().all()
    assert weights[6].isfinite().all()


def test_the_lowest_expert_wins_ties_and_both_zeros_tie(backend):
    logits = torch.zeros(1, 200)
    logits[0, ::2], logits[0, 150] = -0.0, 1e-30
    assert backend.moe_route(logits, 4)[1].tolist() == [[150, 0, 1, 2]]


def test_scores_that_round_to_one_value_do_not_tie(backend):
    weights, ids = backend.moe_route(torch.tensor([[30.0, 50.0, 40.0]]), 2, sigmoid=True)
    assert (weights.tolist(), ids.tolist()) == ([[1, 1]], [[1, 2]])


def test_a_group_counts_its_best_expert_or_with_a_bias_its_best_two(backend):
    """Two equal experts are two. Even a negative score + bias beats an expert of a barred group."""
    logits, options = torch.tensor([[3.0, -9, -9, 2, 2, -9]]), {"sigmoid": True, "groups": 2}
    assert backend.moe_route(logits, 3, **options)[1].tolist() == [[0, 1, 2]]
    assert backend.moe_route(logits, 3, torch.full((6,), -5.0), **options)[1].tolist() == [[3, 4, 5]]


def test_routing_is_that_of_transformers_deepseek_v3(backend):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = deepseek.DeepseekV3Config(hidden_size=256, moe_intermediate_size=8)
    layer, args = deepseek.DeepseekV3MoE(config), moe.logits(Random(), 9, **moe.DEEPSEEK, scale=2.5)
    layer.gate.weight.data, layer.gate.e_score_correction_bias = torch.eye(256), args["bias"]
    _, their_weights, their_ids = layer.gate(args["logits"])
    ours, theirs = (
        torch.zeros(9, 256).scatter(1, ids.long(), weights)
        for weights, ids in (backend.moe_route(**args), (their_weights.detach(), their_ids))
    )
    torch.testing.assert_close(ours, theirs)


def test_a_small_alignment_in_full(backend):
    ids = torch.tensor([[4, 2], [2, 9], [-1, 2]])
    offsets, pairs, rows, block_experts = backend.moe_align(ids, 3, first_expert=2, block_size=2)
    assert offsets.tolist() == [0, 4, 4, 6]
    assert pairs.tolist() == [1, 2, 5, 6, 0, 6, 6, 6]
    assert rows.tolist() == [[4, 0], [1, -1], [-1, 2]]
    assert block_experts.tolist() == [0, 0, 2, -1]


@pytest.mark.parametrize("block_size", [2, 7])
def test_the_worst_routing_uses_every_block(backend, block_size):
    ids = torch.cat([torch.arange(5), torch.zeros(3 * block_size, dtype=torch.int64)])[:, None]
    offsets, pairs, _, _ = backend.moe_align(ids, 5, block_size=block_size)
    assert offsets[-1] == len(pairs) == 8 * block_size


@each_index
@pytest.mark.parametrize("first_expert", [0, 2**30])
def test_ids_far_out_of_range_are_dropped(backend, index, first_expert):
    ids = torch.tensor([[*far_indices(index), first_expert + 1]], dtype=index)
    _, _, rows, _ = backend.moe_align(ids, 4, first_expert=first_expert)
    assert rows.tolist() == [[*[-1] * len(far_indices(index)), 0]]


@each_index
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=short_name)
def test_a_bad_pair_gives_a_row_of_nan(backend, index, dtype):
    x = Random().normal((3, 40), dtype)
    out = backend.moe_permute(x, torch.tensor([5, 6, 7, -1, *far_indices(index)], dtype=index), 2)
    assert_same_bits(out[:2], torch.stack([x[2], torch.zeros_like(x[2])]))
    assert out[2:].float().isnan().all()


@each_index
def test_a_bad_row_gives_its_token_nan_and_a_dropped_one_adds_nothing(backend, index):
    y, bad = Random().normal((3, 40), BF16), [3, -2, *far_indices(index)]
    rows = torch.tensor([[2, row] for row in (-1, *bad)], dtype=index)
    weights = torch.tensor([[1, NAN], *[[1, 0]] * len(bad)])
    out = backend.moe_combine(y, weights, rows)
    assert_same_bits(out[0], y[2])
    assert out[1:].isnan().all()


def test_no_rows_at_all(backend):
    none, ones = torch.empty(0, 8), torch.ones(2, 8)
    assert_same_bits(backend.moe_combine(none, torch.ones(2, 1), torch.tensor([[-1], [-1]]), ones), ones)
    assert backend.moe_permute(none, torch.tensor([0]), 2).tolist() == [[0] * 8]


def test_the_ranks_results_add_up_to_the_layer(backend):
    random = Random()
    x, gains = random.normal((9, 40)), random.uniform((12, 1))
    weights, ids = backend.moe_route(random.normal((9, 12)), 3)
    total = None
    for first in (0, 4, 8):
        _, pairs, rows, row_experts = backend.moe_align(ids, 4, first_expert=first)
        y = backend.moe_permute(x, pairs, 3) * gains[first + row_experts]
        total = backend.moe_combine(y, weights, rows, total)
    torch.testing.assert_close(total, (weights[..., None] * gains[ids] * x[:, None]).sum(dim=1))


def test_a_token_does_not_feel_the_rest_of_the_batch(backend):
    args = moe.logits(Random(), 9, **moe.DEEPSEEK)
    alone = backend.moe_route(**args | {"logits": args["logits"][6:7]})
    assert_same_bits(alone, [result[6:7] for result in backend.moe_route(**args)])
    args = moe.results(Random(), 9)
    alone = backend.moe_combine(args["y"], args["routing_weights"][6:7], args["rows"][6:7])
    assert_same_bits(alone, backend.moe_combine(**args)[6:7])


@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing_faults_are_caught(sigmoid):
    args = moe.logits(Random(), sigmoid=sigmoid, renormalize=True)
    assert_caught("moe_route", args, {"logits": args["logits"].half().float()})
    assert_caught("moe_route", args, {"renormalize": False})
    assert_caught("moe_route", args, {"bias": Random().uniform((128,), 0, 0.1)}, result=1)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_a_dropped_choice_or_a_rounded_weight_is_caught(dtype):
    args = moe.results(Random(), dtype=dtype)
    assert_caught("moe_combine", args, {"rows": args["rows"].masked_fill(args["rows"] == 0, -1)})
    assert_caught("moe_combine", args, {"routing_weights": args["routing_weights"].to(BF16)})


@pytest.mark.parametrize(
    ("op", "argument", "changes"),
    [
        ("moe_route", "logits", {"logits": torch.zeros(1, 1025), "bias": None}),
        ("moe_route", "logits", {"logits": torch.zeros(1, 0), "bias": None}),
        *(("moe_route", "top_k", {"top_k": top_k}) for top_k in (0, 33)),
        ("moe_route", "top_k", {"groups": 32, "top_groups": 1, "top_k": 9}),
        *(("moe_route", "groups", {"groups": groups}) for groups in (0, 64)),
        ("moe_route", "groups", {"logits": torch.zeros(1, 60), "bias": None}),
        ("moe_route", "groups", {"logits": torch.zeros(1, 60), "bias": None, "groups": 6}),
        *(("moe_route", "top_groups", {"top_groups": groups}) for groups in (0, 9)),
        *(("moe_route", "shared_experts", {"shared_experts": count}) for count in (-1, 25)),
        *(("moe_route", "scale", {"scale": scale}) for scale in (-1.0, INF, NAN)),
        *(("moe_align", "num_experts", {"num_experts": count}) for count in (0, 1025)),
        *(("moe_align", "first_expert", {"first_expert": first}) for first in (-1, 2**30 + 1)),
        *(("moe_align", "block_size", {"block_size": size}) for size in (0, 1025)),
        *(
            ("moe_align", "expert_ids", {"expert_ids": torch.zeros(shape, dtype=torch.int32)})
            for shape in [(1, 0), (1, 33), (2**17 + 1, 8)]
        ),
        *(("moe_permute", "top_k", {"top_k": top_k}) for top_k in (0, 33)),
        ("moe_permute", "x", {"x": torch.zeros(6, 0)}),
        ("moe_combine", "y", {"y": torch.zeros(18, 12), "residual": None}),
        ("moe_combine", "y", {"y": torch.zeros(17, 8), "rows": None, "residual": None}),
        ("moe_combine", "routing_weights", {"routing_weights": torch.zeros(6, 33)}),
        ("moe_combine", "residual", {"residual": torch.zeros(6, 264, dtype=F16)}),
    ],
)
def test_refused(backend, op, argument, changes):
    assert_refused(backend, op, BY_NAME[f"{op}-typical"].args() | changes, argument)
