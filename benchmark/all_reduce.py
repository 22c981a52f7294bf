"""Checks, then times, all_reduce in one shot and in two beside NCCL. It needs a GPU for each rank."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from benchmark.timing import capture, replay_microseconds
from decodeops.distributed import MAX_BYTES, MAX_RANKS, Communicator

CALLS_PER_GRAPH = 100


def microseconds(reduce: Callable[[Tensor], object], shape: tuple[int, int]) -> float:
    """The slowest rank's time for one call in a graph. The message is in L2, as after a product."""
    pattern = (torch.arange(shape[0] * shape[1], device="cuda") % 7).view(shape).bfloat16()
    x = pattern * dist.get_rank()
    reduce(x)
    if not torch.equal(x, pattern * sum(range(dist.get_world_size()))):
        raise RuntimeError(f"a wrong sum of shape {shape}")

    x.zero_()
    graph, _ = capture(lambda: [reduce(x) for _ in range(CALLS_PER_GRAPH)])
    slowest = torch.tensor(replay_microseconds(graph) / CALLS_PER_GRAPH, device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.cuda.set_device(rank)
    torch.cuda.set_stream(torch.cuda.Stream())
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=options.ranks)

    def show(*cells: object) -> None:
        if rank == 0:
            print("|", " | ".join(map(str, cells)), "|", flush=True)

    with Communicator(max_bytes=MAX_BYTES) as communicator:
        if communicator.fallback_reason:
            raise SystemExit(f"the kernel cannot run: {communicator.fallback_reason}")
        contenders: dict[str, Callable[[Tensor], object]] = {
            "One shot": partial(communicator.all_reduce, two_shot=False),
            "Two shots": partial(communicator.all_reduce, two_shot=True),
            "Chosen by size": communicator.all_reduce,
            "NCCL": dist.all_reduce,
        }
        show("Rows", "KiB", *(f"{name}, us" for name in contenders))
        show(*["---"] * (2 + len(contenders)))
        for rows in options.rows:
            times = [microseconds(reduce, (rows, options.columns)) for reduce in contenders.values()]
            communicator.check()
            show(rows, 2 * rows * options.columns // 1024, *(f"{time:.1f}" for time in times))
    dist.destroy_process_group()


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(prog="python -m benchmark.all_reduce", description=__doc__)
    parser.add_argument(
        "--ranks", type=int, choices=range(2, MAX_RANKS + 1), default=min(max(gpus, 2), MAX_RANKS)
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024], help="of bf16")
    parser.add_argument("--columns", type=int, default=8192)
    options = parser.parse_args()
    if gpus < options.ranks:
        parser.error(f"needs {options.ranks} GPUs, found {gpus}")
    if not all(0 < 2 * rows * options.columns <= MAX_BYTES for rows in options.rows):
        parser.error(f"a message must have 2 to {MAX_BYTES} bytes")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, f"{folder}/store"), options.ranks)


if __name__ == "__main__":
    main()
