"""The all_reduce op, with ranks that really wait for one another, and with ranks that do not come."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import decodeops
from cases.all_reduce import arrival, no_faults, used_buffers
from decodeops._samples.all_reduce import last_to_arrive
from decodeops.reference.all_reduce import DISAGREED, LATE
from oracles.expected import Expected, roundoff
from support import backends
from support.marks import each_float
from support.ranks import ordered_sum, run_processes
from support.refusals import assert_refused, broadcast, changed, misaligned, to, zeros
from support.tensors import BF16, F16, F32, FLOATS, Copier, Random, assert_same_bits

either_mode = pytest.mark.parametrize("two_shot", [False, True], ids=["one-shot", "two-shot"])


def results_of_each_rank(backend, inputs, two_shot):
    for rank in range(len(inputs)):
        args = last_to_arrive([x.clone() for x in inputs], used_buffers(len(inputs)), rank, two_shot)
        backend.all_reduce(**args)
        assert not args["faults"].any()
        yield args["x"]


@either_mode
@each_float
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_rank_gets_the_bits_of_the_ordered_sum(backend, ranks, dtype, two_shot):
    inputs = Random().normal((ranks, 501), dtype)
    terms = inputs.double()
    expected = Expected("x", terms.sum(0), dtype, (ranks - 1) * roundoff(F32) * terms.abs().sum(0))
    for result in results_of_each_rank(backend, inputs, two_shot):
        assert_same_bits(result, ordered_sum(inputs))
        expected.check(result)
    with pytest.raises(AssertionError, match="elements are wrong"):
        expected.check(ordered_sum(inputs[1:]))


@either_mode
@pytest.mark.parametrize(
    ("dtype", "terms", "total"),
    [
        (F32, [2**24, 1, -(2**24)], 0),  # Any order that starts elsewhere gives 1
        (BF16, [256, 1, 1], 258),  # Rounding twice would give 256
        (F16, [60000, 60000, -60000], 60000),
        (F16, [60000, 60000, 0], math.inf),
        (BF16, [-0.0, -0.0, -0.0], -0.0),
        (BF16, [1, math.nan, 1], math.nan),
        (F32, [math.inf, 1, -math.inf], math.nan),
    ],
    ids=str,
)
def test_special_sums(backend, dtype, terms, total, two_shot):
    for result in results_of_each_rank(backend, torch.tensor(terms, dtype=dtype)[:, None], two_shot):
        assert_same_bits(result, torch.tensor([total], dtype=dtype))


@backends.on("reference", "emulator")
@pytest.mark.parametrize(("ranks", "tested"), [(2, 0), (4, 2), (8, 7)])
def test_ranks_as_threads(backend, ranks, tested):
    """The emulator runs one kernel at a time, so the other ranks are references. The steps wrap around."""
    random = Random(ranks)
    buffers = used_buffers(ranks, payload=256, steps=2**32 - 6)
    sizes = [1, 700, 30, 2500, 129, 8]
    rounds = [random.normal((ranks, size), FLOATS[i % 3]) for i, size in enumerate(sizes)]
    expected = [ordered_sum(inputs).expand_as(inputs) for inputs in rounds]

    def play(rank):
        ops = backend if rank == tested else decodeops
        for i, inputs in enumerate(rounds):
            ops.all_reduce(inputs[rank], buffers, no_faults(ranks), rank, two_shot=i % 2 == 1)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(play, range(ranks)))
    assert_same_bits(rounds, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_10000_rounds_with_ranks_as_streams(ranks):
    run_processes("support.stream_ranks", [[ranks]], CUDA_DEVICE_MAX_CONNECTIONS="32")


@either_mode
def test_a_rank_that_never_arrives(backend, two_shot):
    """The call takes one timeout, however many tiles it has. Later ones give up at once, and send nothing."""
    args = Copier(backend.device)(arrival(Random(), two_shot=two_shot, channels=1, payload=2048))
    args["buffers"][1][:, :, 2] = 0
    start = time.monotonic()
    backend.all_reduce(**args | {"timeout": 0.05})
    assert args["x"].isnan().all()
    assert time.monotonic() - start >= 0.05
    assert args["faults"].nonzero().tolist() == [[2, LATE]]

    before = Copier(backend.device)(args["buffers"])
    x = torch.ones(20000, device=backend.device)
    backend.all_reduce(**args | {"x": x, "timeout": 5.0})
    assert x.isnan().all()
    assert time.monotonic() - start < 5
    assert args["faults"].nonzero().tolist() == [[2, LATE]]
    assert_same_bits(args["buffers"], before)


def test_a_long_message_waits_only_once(backend):
    x, faults = torch.ones(100_000, dtype=BF16), no_faults(2)
    start = time.monotonic()
    backend.all_reduce(x, used_buffers(2), faults, 0, timeout=0.1)
    assert time.monotonic() - start < 5  # Each channel has 98 tiles
    assert x.isnan().all()
    assert faults.nonzero().tolist() == [[1, LATE]]


def test_a_late_rank_gets_a_right_sum_and_then_an_error(backend):
    buffers, faults = used_buffers(2), no_faults(2)
    backend.all_reduce(torch.full((9,), 1.0), buffers, no_faults(2), 0, timeout=0.01)
    backend.all_reduce(torch.full((9,), 5.0), buffers, no_faults(2), 0, timeout=0.01)
    first, second = torch.full((9,), 2.0), torch.full((9,), 2.0)
    backend.all_reduce(first, buffers, faults, 1, timeout=0.01)
    assert first.eq(3).all()
    assert not faults.any()
    backend.all_reduce(second, buffers, faults, 1, timeout=0.01)
    assert second.isnan().all()
    assert faults.nonzero().tolist() == [[0, LATE]]


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(449, dtype=BF16)},
        {"x": torch.ones(900, dtype=BF16)},
        {"x": torch.ones(450, dtype=F16)},
        {"two_shot": True},
    ],
    ids=["shorter", "longer", "dtype", "mode"],
)
def test_ranks_that_disagree(backend, change):
    """The longer message takes two channels that the others do not use, and does not wait for them."""
    args = arrival(Random(), channels=4) | Copier("cpu")(change)
    backend.all_reduce(**args | {"timeout": 5.0})
    assert args["x"].isnan().all()
    assert args["faults"].nonzero().tolist() == [[0, DISAGREED], [2, DISAGREED]]


def each(change):
    return lambda buffers: [change(buffer) for buffer in buffers]


def last(change):
    return lambda buffers: [*buffers[:-1], change(buffers[-1])]


REFUSALS = {
    "vast-x": ("x", torch.zeros(1).expand(2**27 + 1)),
    "broadcast-x": ("x", broadcast),
    "no-ranks": ("buffers", []),
    "one-rank": ("buffers", used_buffers(1)),
    "nine-ranks": ("buffers", used_buffers(9)),
    "a-buffer-too-few": ("buffers", lambda buffers: buffers[:2]),
    "one-buffer-twice": ("buffers", lambda buffers: [*buffers[:2], buffers[0]]),
    "flat-buffers": ("buffers", each(torch.flatten)),
    "17-channels": ("buffers", each(zeros(17, 2, 3, 256))),
    "no-payload": ("buffers", each(zeros(2, 2, 3, 128))),
    "ragged-payload": ("buffers", each(lambda buffer: buffer[..., :200])),
    "unlike-buffers": ("buffers", last(zeros(2, 2, 3, 256))),
    "signed-buffer": ("buffers", last(to(torch.int8))),
    "misaligned-buffer": ("buffers", last(misaligned)),
    "broadcast-buffer": ("buffers", last(broadcast)),
    "broadcast-faults": ("faults", broadcast),
    "rank-minus-1": ("rank", -1),
    "rank-3-of-3": ("rank", 3),
    "timeout-0": ("timeout", 0.0),
    "nan-timeout": ("timeout", math.nan),
    "endless-timeout": ("timeout", math.inf),
}


@pytest.mark.parametrize(("name", "change"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, name, change):
    assert_refused(backend, "all_reduce", changed(arrival(Random()), {name: change}), name)


@pytest.mark.cuda
def test_a_buffer_on_the_host_is_refused():
    args = Copier("cuda")(arrival(Random()))
    args["buffers"][2] = args["buffers"][2].cpu().pin_memory()
    with pytest.raises(RuntimeError, match=r"^all_reduce: buffers\[2\] must be on cuda:0 as x is, got cpu"):
        decodeops.all_reduce(**args)
