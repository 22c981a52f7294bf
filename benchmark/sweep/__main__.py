"""Times each op across sizes and options, and prints its cliffs."""

import argparse
import sys
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

import decodeops
from benchmark import bound, timing
from benchmark.conditions import Conditions
from benchmark.results import RESULTS_FOLDER
from benchmark.sweep import report
from benchmark.sweep.catalog import SWEEPS
from benchmark.sweep.plan import Series, Sweep
from benchmark.sweep.results import FILE_NAME, Curve, Point, SweepRun


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _point(sweep: Sweep, series: Series, size: int, rough_microseconds: float) -> Point:
    with torch.device("cuda"):
        problem = sweep.problem(series, size)
    op = getattr(decodeops, sweep.op)
    leaves, structure = tree_flatten(problem.arguments)
    tensors = [leaf if isinstance(leaf, Tensor) else None for leaf in leaves]

    def run(*copies: Tensor | None) -> Any:
        merged = [leaf if copy is None else copy for leaf, copy in zip(leaves, copies, strict=True)]
        return op(**structure.unflatten(merged))

    moved = (problem.bytes_read or _bytes(tensors)) + _bytes(run(*tensors))
    microseconds = timing.microseconds(
        run,
        tensors,
        from_l2=sweep.from_l2,
        bytes_read=problem.bytes_read,
        rough_microseconds=rough_microseconds,
    )
    least = bound.microseconds(moved, problem.flops, problem.eight_bit)
    return Point(size, round(microseconds, 2), float(f"{least:.4g}"))


def _curves(sweep: Sweep) -> Iterator[Curve]:
    """A graph needs fewer calls the slower they are, so each is guessed to take as long as the one before."""
    for series in sweep.series():
        points: list[Point] = []
        for size in series.sizes:
            points.append(_point(sweep, series, size, points[-1].microseconds if points else 0))
        yield Curve(sweep.name, series.axis, dict(series.fixed), series.option, points)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.sweep", description=__doc__)
    parser.add_argument("ops", nargs="*", help="names or glob patterns, such as '*norm' (default: all)")
    parser.add_argument(
        "--out", type=Path, help="default: benchmark/results, or build/sweep if ops are named"
    )
    options = parser.parse_args()
    for pattern in options.ops:
        if not any(fnmatch(sweep.op, pattern) for sweep in SWEEPS):
            swept = ", ".join(sorted({sweep.op for sweep in SWEEPS}))
            parser.error(f"no sweep matches {pattern!r}. There are sweeps of {swept}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    sweeps = {
        each.name: each for pattern in options.ops or ["*"] for each in SWEEPS if fnmatch(each.op, pattern)
    }
    folder = options.out or (Path("build/sweep") if options.ops else RESULTS_FOLDER)
    folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    run, began = SweepRun(Conditions.current(parser.prog), []), time.monotonic()
    for sweep in sweeps.values():
        run.curves += _curves(sweep)
        run.save(folder / FILE_NAME)
        torch.cuda.empty_cache()
        print(f"[{time.monotonic() - began:.1f} s] {sweep.name}", file=sys.stderr)
    print(report.page(run))


if __name__ == "__main__":
    main()
