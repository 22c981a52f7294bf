"""One rank of a Communicator: `-m support.process_rank <store> <backend> <rank> <devices>...`."""

import itertools
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from decodeops import distributed
from decodeops.distributed import Communicator
from support.ranks import ordered_sum
from support.tensors import BF16, F32, FLOATS, Random, assert_same_bits


def assert_sums(communicator, reduce, shape, dtype=BF16, seed=0, exact_terms=False):
    """Small whole numbers have one sum in any order, which torch.distributed needs."""
    random, shape = Random(seed), (communicator.ranks, *shape)
    inputs = random.integers(shape, -9, 9).to(dtype) if exact_terms else random.normal(shape, dtype)
    x = inputs[communicator.rank].to(communicator.device, copy=True)
    reduce(x)
    assert_same_bits(x.cpu(), ordered_sum(inputs))


def any_route(device):
    """What holds for the kernel and for torch.distributed alike."""
    with Communicator(device=device) as communicator:
        assert communicator.fallback_reason == (None if device != "cpu" else "rank 0 is not on a GPU")

        def on_a_view(x):
            communicator.all_reduce(x.T)

        for dtype in (*FLOATS, torch.int64):
            for shape, reduce in [
                ((), communicator.all_reduce),
                ((0,), communicator.all_reduce),
                ((3, 70), on_a_view),
            ]:
                assert_sums(communicator, reduce, shape, dtype, exact_terms=True)

        def doubled(x):
            communicator.all_reduce(first := 3 * x)
            if communicator.rank == 0:  # The others ignore this sum, and must still take part
                x.add_(0 * first.abs())
            y = 2 * x
            communicator.all_reduce(y)
            x.copy_(y / 2)

        compiled = torch.compile(doubled, fullgraph=True, dynamic=True, backend="aot_eager")
        for batch in (3, 5):
            assert_sums(communicator, compiled, (batch, 64), exact_terms=True)
        with pytest.raises(RuntimeError, match=f"^all_reduce: x must be on {device} as the communicator is"):
            communicator.all_reduce(torch.ones(1, device="meta"))
    for reduce in (communicator.all_reduce, compiled):
        with pytest.raises(RuntimeError, match="has been closed"):
            reduce(torch.ones((3, 64), dtype=BF16, device=device))
    communicator.close()


def groups(device):
    alone, _ = dist.new_subgroups(group_size=1)
    with Communicator(alone, device) as communicator:
        assert communicator.fallback_reason == "the kernel takes 2 to 8 ranks, and the group has 1"
        assert_sums(communicator, communicator.all_reduce, (5,))
    with pytest.raises(ValueError, match="max_bytes must be the same on all ranks"):
        Communicator(device=device, max_bytes=dist.get_rank())


def kernel_route(device):
    """Processes that share a GPU take turns, of milliseconds each, so the rounds are few."""
    before = torch.cuda.memory_allocated()
    with Communicator(device=device, max_bytes=2**21, timeout=10) as communicator:
        assert torch.cuda.memory_allocated() > before
        with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
            for seed, dtype in enumerate(FLOATS):
                for two_shot in (None, False, True):

                    def reduce(x, two_shot=two_shot):
                        communicator.all_reduce(x, two_shot=two_shot)

                    assert_sums(communicator, reduce, (1 + 60 * seed, 4099), dtype, seed)
        assert not communicator.uses_kernel(torch.empty(2**19 + 1, device=device))
        assert_sums(communicator, communicator.all_reduce, (2**19 + 1,), F32, exact_terms=True)
        replays(communicator)
        communicator.check()
        dist.barrier()
    assert torch.cuda.memory_allocated() == before


def replays(communicator):
    static = torch.empty((2, 4096), dtype=BF16, device=communicator.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        communicator.all_reduce(static[0], two_shot=False)
        communicator.all_reduce(static[1], two_shot=True)

    def replay(x):
        static.copy_(x)
        graph.replay()
        x.copy_(static)

    for seed in range(3):
        assert_sums(communicator, replay, static.shape, seed=seed)
        assert_sums(communicator, communicator.all_reduce, (100,), seed=seed)


def last_rank_stays_away(device):
    with Communicator(device=device, timeout=0.2) as communicator:
        absent = communicator.ranks - 1
        if communicator.rank != absent:
            x = torch.ones(4096, device=device)
            communicator.all_reduce(x)
            assert x.isnan().all()
            for call in (communicator.check, lambda: communicator.all_reduce(x), communicator.check):
                with pytest.raises(RuntimeError, match=r"^all_reduce: rank \d did not arrive within 0.2 s"):
                    call()
        dist.barrier()


def one_rank_cannot_map(device):
    calls = itertools.count(1)

    def refusing(handle, device, mapped=distributed._mapped):
        buffer = mapped(handle, device)
        if dist.get_rank() == 1 and next(calls) == dist.get_world_size() - 1:
            raise RuntimeError("refused")
        return buffer

    with mock.patch.object(distributed, "_mapped", refusing), Communicator(device=device) as communicator:
        assert communicator.fallback_reason == "rank 1 could not share GPU memory: refused"
        assert_sums(communicator, communicator.all_reduce, (100,), exact_terms=True)


def main(store, backend, rank, *devices):
    device = devices[int(rank)]
    if device != "cpu":
        torch.cuda.set_device(device)
    group = {"rank": int(rank), "world_size": len(devices), "timeout": timedelta(seconds=120)}
    dist.init_process_group(backend, f"file://{store}", **group)
    on_gpus = [kernel_route, last_rank_stays_away, one_rank_cannot_map] if device != "cpu" else []
    for scenario in (*on_gpus, any_route, groups):
        scenario(device)
        print(f"rank {rank}: {scenario.__name__} passed", flush=True)
    left_open = Communicator(device=device)  # Until the process ends, after its group
    assert_sums(left_open, left_open.all_reduce, (100,), exact_terms=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
