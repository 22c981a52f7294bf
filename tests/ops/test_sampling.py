"""Contract, point 8: ids are valid for any row, the lowest index wins a tie, and rows bring their seeds."""

import math
from itertools import product

import pytest
import torch

from cases import sampling
from decodeops import reference
from decodeops.reference.philox import philox
from support import backends
from support.tensors import FLOATS, Copier, Random, short_name


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("columns", [3, 100352])
def test_degenerate_rows(backend, dtype, columns):
    logits = torch.full((5, columns), -math.inf, dtype=dtype)
    logits[1] = math.nan
    logits[2, -1] = -1
    logits[3, 1] = 0
    logits[4, [columns // 2, -1]] = 2
    assert backend.argmax(logits).tolist() == [0, 0, columns - 1, 1, columns // 2]


def draw(backend, rows, count=1, seed=0, **settings):
    """Calls with offsets from 0 up. One row of a list is repeated `count` times."""
    logits = torch.tensor(rows).expand(count, -1) if isinstance(rows, list) else rows
    tensors = {name: v if isinstance(v, bool) else torch.as_tensor(v) for name, v in settings.items()}
    offsets = tensors.pop("offsets", torch.arange(len(logits)))
    return backend.sample(logits, torch.tensor(seed), offsets, **tensors).tolist()


def renormalized(backend, row, **filters):
    tensors = {name: torch.tensor(value) for name, value in filters.items()}
    return backend.renorm_probs(torch.tensor([row]), **tensors)[0].tolist()


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.5, "min_p": 0.1}], ids=str)
def test_a_row_without_a_distribution_gives_its_argmax(backend, filters):
    inf, nan = math.inf, math.nan
    rows = torch.tensor([[-inf, -inf, -inf], [nan, nan, nan], [1, inf, inf], [inf, 2, nan]])
    assert draw(backend, rows, **filters) == [0, 0, 1, 2]
    probs = torch.cat([rows, torch.tensor([[0.0, 0, 0], [-2, -1, -3]])])
    assert draw(backend, probs, from_probs=True, **filters) == [0, 0, 1, 2, 0, 1]
    assert all(math.isnan(p) for row in probs.tolist() for p in renormalized(backend, row, **filters))


def test_the_only_finite_logit_wins(backend):
    top_k, top_p = zip(*product([1, 50, 2**30], [0, 1e-9, 1.0]), strict=True)
    logits = torch.full((9, 100352 if backend.name == "cuda" else 33001), -math.inf)
    places = [0, 1, 4095, 4096, 20000, 32767, 32768, 32999, logits.shape[1] - 1]
    logits[range(9), places] = -1e4
    assert draw(backend, logits, top_k=top_k, top_p=top_p) == places


@pytest.mark.parametrize(
    ("row", "filters", "expected"),
    [
        ([0.4, 0.3, 0.3, 0], {"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ([0.125, 0.25, 0.5, 0.125], {"top_p": 0.75}, [0, 1 / 3, 2 / 3, 0]),
        ([0.125, 0.25, 0.5, 0.125], {"top_p": 0.76}, [1 / 7, 2 / 7, 4 / 7, 0]),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.55}, [1, 0, 0, 0]),
        ([0.5, 0.25, 0.125, 0.125], {"min_p": 0.5}, [2 / 3, 1 / 3, 0, 0]),
        ([0.5, 0.25, 0.125, 0.125], {"top_p": 0.6, "min_p": 0.5}, [2 / 3, 1 / 3, 0, 0]),
        ([3.0, -1, 1, 0], {"top_k": 3}, [0.75, 0, 0.25, 0]),
        ([3e38, 3e38, 1e-45, 0], {"top_p": 0.9}, [0.5, 0.5, 0, 0]),
        ([2.0**-149, 2.0**-148, 0, 0], {"top_p": 0.9}, [1 / 3, 2 / 3, 0, 0]),
        ([0.5, 0.5, 0.25, 0], {"top_k": -1, "top_p": math.nan, "min_p": math.nan}, [0.4, 0.4, 0.2, 0]),
        ([0.5, 0.5, 0.25, 0], {"top_k": 2**32 + 1, "top_p": 7.0, "min_p": 7.0}, [0.5, 0.5, 0, 0]),
        ([0.5, 0.5, 0.25, 0], {"top_p": -1.0}, [1, 0, 0, 0]),
    ],
    ids=[
        *("tie-at-k", "p-just-reached", "p-crossed", "p-of-the-top-k", "tie-at-min-p", "min-p-comes-last"),
        *("negative", "huge", "subnormal", "filters-off", "above-range", "below-range"),
    ],
)
def test_what_the_filters_keep(backend, row, filters, expected):
    assert renormalized(backend, row, **filters) == pytest.approx(expected, rel=1e-6, abs=0)
    drawn = draw(backend, row, count=24, from_probs=True, **filters)
    assert set(drawn) == {token for token, p in enumerate(expected) if p > 0}


def test_a_flat_row_keeps_its_first_tokens(backend):
    for filters in ({"top_k": 1250}, {"top_p": 0.25}, {"top_k": 2500, "top_p": 0.5}):
        assert renormalized(backend, [1.0] * 5000, **filters) == pytest.approx([1 / 1250] * 1250 + [0] * 3750)


@backends.on_kernels
@pytest.mark.parametrize("from_probs", [False, True])
@pytest.mark.parametrize(
    ("shape", "top_p"), [("normal", 0.6), ("tied", 0.65), ("sorted", 0.7), ("peaked", 0.9)], ids=str
)
def test_rejection_ends_at_the_winner_among_the_kept(backend, shape, top_p, from_probs):
    """Many first winners are not kept, and tiles that hold many likely tokens must race again."""
    count = 2000 if backend.name == "cuda" else 24
    rows = sampling.values(Random(), count, 1027, torch.float32, shape, from_probs)
    settings = {"top_p": top_p, "temperature": 0.8, "from_probs": from_probs}
    assert draw(backend, rows, **settings) == draw(backends.load("reference"), rows, **settings)


@backends.on_kernels
@pytest.mark.parametrize("shape", ["normal", "flat"])
def test_rejection_in_rows_that_a_cluster_shares(backend, shape):
    """With many tiles one pass tests two winners, and on a GPU a thread races more than one tile."""
    count, columns, calls = (12, 300001, 16) if backend.name == "cuda" else (3, 17000, 8)
    rows = sampling.values(Random(), count, columns, torch.float32, shape, as_probs=True).to(backend.device)
    for seed in torch.arange(calls, device=backend.device):
        arguments = rows, seed, torch.arange(count, device=backend.device)
        settings = {"top_p": torch.tensor(0.61, device=backend.device), "from_probs": True}
        assert torch.equal(backend.sample(*arguments, **settings), reference.sample(*arguments, **settings))


@pytest.mark.parametrize(("top_p", "tokens"), [(0.75, {0}), (0.75 + 2**-24, {0, 1}), (0.875, {0, 1})])
def test_a_winner_at_the_very_edge_of_top_p(backend, top_p, tokens):
    """Sums of floats cannot tell these apart, so the exact search does."""
    assert set(draw(backend, [0.75, 0.125, 0.125], count=48, from_probs=True, top_p=top_p)) == tokens


def test_temperatures_at_their_ends(backend):
    row = [-math.inf, 1, 2, 2, 2 - 2**-22]
    for greedy in (0.0, -1.0, math.nan):
        assert set(draw(backend, row, count=4, temperature=greedy)) == {2}
    assert set(draw(backend, row, count=16, temperature=1e-45, top_p=0.9)) == {2, 3}
    assert set(draw(backend, row, count=40, temperature=math.inf, top_p=0.9)) == {1, 2, 3, 4}


# Under seed 0, these offsets give token 1 the random bits 0, and token 2 the bits 2^32 - 1.
LUCKIEST, UNLUCKIEST = 371492825, 389732782


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}], ids=str)
def test_the_extreme_random_values(backend, filters):
    zero = torch.tensor(0)
    bits = philox((zero, zero), (zero, zero, torch.tensor([LUCKIEST, UNLUCKIEST]), zero))
    assert (bits[1][0], bits[2][1]) == (0, 2**32 - 1)
    alone = torch.eye(4).repeat_interleave(2, dim=0).log()
    assert draw(backend, alone, offsets=[LUCKIEST, UNLUCKIEST] * 4, **filters) == [0, 0, 1, 1, 2, 2, 3, 3]

    # The luckiest time is 2^-33, and here token 0's is 0.377. So one chance in 3 billion is enough to win.
    rows = torch.tensor([[0.38, 2**-33, 0, 0], [0.37, 2**-33, 0, 0]])
    assert draw(backend, rows.log(), offsets=LUCKIEST, **filters) == [0, 1]


def test_a_token_depends_only_on_its_row(backend):
    """Alone, a row is shared by a cluster, and in a large batch it is not."""
    on_gpu = backend.name == "cuda"
    args = sampling.draws(Random(), batch=140 if on_gpu else 7, columns=151936 if on_gpu else 17000)
    del args["from_probs"]
    args = Copier(backend.device)(args)
    tokens = backend.sample(**args)
    for count in (1, 2, 16, 20, 33, 64, 140) if on_gpu else (1, 2):
        rows = Random(count).permutation(len(tokens))[:count]
        assert torch.equal(backend.sample(**{name: a[rows] for name, a in args.items()}), tokens[rows])


@backends.on_public_ops
def test_numbers_stand_for_tensors(backend):
    logits, numbers = Random().normal((5, 100)), {"top_k": 20, "top_p": 0.8, "min_p": 0.01}
    tensors = {name: torch.full((5,), value) for name, value in numbers.items()}
    expected = backend.sample(
        logits, torch.tensor([3]), torch.tensor(4), temperature=torch.tensor(9.0), **tensors
    )
    assert torch.equal(backend.sample(logits, 3, 4, temperature=9, **numbers), expected)
    assert torch.equal(backend.renorm_probs(logits, **numbers), backend.renorm_probs(logits, **tensors))
    with pytest.raises(TypeError, match="must be integers"):
        backend.sample(logits, 3, 4, top_k=0.9)


def test_a_mask_skips_rows_that_either_tensor_lacks(backend):
    logits, bitmask = torch.zeros(4, 3), torch.full((3, 1), 0b010, dtype=torch.int32)
    backend.apply_token_bitmask(logits, bitmask, torch.tensor([2, -1, 3, 2, 2**32, 99]))
    assert logits.tolist() == [[0, 0, 0], [0, 0, 0], [-math.inf, 0, -math.inf], [0, 0, 0]]
