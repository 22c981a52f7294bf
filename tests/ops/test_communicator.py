"""decodeops.distributed.Communicator, between real processes. support/process_rank.py has what they do."""

import math

import pytest
import torch

from decodeops.distributed import Communicator, _obstacle, _Place, _prefers_two_shots
from support.ranks import run_processes

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


@pytest.fixture
def run_ranks(tmp_path, capfd):
    def run(backend, devices):
        argument_lists = [[tmp_path / "store", backend, rank, *devices] for rank in range(len(devices))]
        run_processes("support.process_rank", argument_lists, **LOOPBACK)
        errors = capfd.readouterr().err
        assert "before all shared CUDA tensors released" not in errors
        assert "Traceback" not in errors  # From an exit handler, which cannot change the exit code

    return run


def test_on_the_cpu_it_falls_back_to_gloo(run_ranks):
    run_ranks("gloo", ["cpu"] * 2)


@pytest.mark.cuda
def test_two_processes_that_share_a_gpu(run_ranks):
    run_ranks("gloo", ["cuda:0"] * 2)  # NCCL refuses to share one


@pytest.mark.cuda
@pytest.mark.parametrize("ranks", [pytest.param(count, marks=needs_gpus(count)) for count in (2, 4, 8)])
def test_a_gpu_for_each_rank(run_ranks, ranks):
    if not all(torch.cuda.can_device_access_peer(0, peer) for peer in range(1, ranks)):
        pytest.skip("needs peer access")
    run_ranks("nccl", [f"cuda:{rank}" for rank in range(ranks)])


@pytest.mark.cuda
@needs_gpus(2)
def test_the_benchmark_runs_and_checks_its_sums(capfd):
    run_processes("benchmark.all_reduce", [["--ranks", 2, "--rows", 1, 64]], **LOOPBACK)
    assert "| 64 |" in capfd.readouterr().out


def on_one_node(*gpus):
    return [_Place("node", gpu, frozenset(gpus)) for gpu in gpus]


@pytest.mark.parametrize(
    ("places", "reason"),
    [
        (on_one_node("a", "a"), None),
        (on_one_node(*"abcdefgh"), None),
        (on_one_node(*"abcdefghi"), "the kernel takes 2 to 8 ranks, and the group has 9"),
        ([*on_one_node("a"), _Place("other", "b")], "the ranks are on several nodes"),
        ([*on_one_node("a"), _Place("node")], "rank 1 is not on a GPU"),
        (
            [*on_one_node("a", "b", "c")[:2], _Place("node", "c", frozenset("ac"))],
            "rank 2 cannot see rank 1's GPU, or has no peer access to it",
        ),
    ],
)
def test_what_rules_out_the_kernel(places, reason):
    assert _obstacle(places) == reason


@pytest.mark.parametrize(("ranks", "most"), [(2, 2**28), (4, 341 * 1024), (8, 97 * 1024)])
def test_the_largest_message_for_one_shot(ranks, most):
    assert not _prefers_two_shots(most, ranks)
    assert _prefers_two_shots(most + 1024, ranks) == (ranks > 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_bytes", -1), ("max_bytes", 2**28 + 1), ("timeout", 0), ("timeout", math.nan), ("timeout", 3601)],
)
def test_refused(name, value):
    with pytest.raises(ValueError, match=f"^Communicator: {name} must be .+, got {value}"):
        Communicator(**{name: value})
