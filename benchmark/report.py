"""Regenerates the chart and the figures in the README and docs from benchmark/results/. Needs no GPU."""

import argparse
from pathlib import Path

from benchmark import chart, tables
from benchmark.results import RESULTS_FOLDER, Run
from benchmark.step import results as step_results
from benchmark.step import tables as step_tables

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"


def _replace_block(path: Path, name: str, *paragraphs: str) -> None:
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    before, found_begin, rest = path.read_text().partition(begin)
    _, found_end, after = rest.partition(end)
    if not (found_begin and found_end):
        raise SystemExit(f"{path} must contain {begin} and, after it, {end}")
    path.write_text(before + "\n\n".join((begin, *paragraphs, end)) + after)


def _report_ops(run: Run) -> None:
    chart.draw(run, RESULTS_FOLDER / "speed.png")
    (RESULTS_FOLDER / "results.md").write_text(tables.page(run))
    _replace_block(
        PAGE,
        "results",
        tables.setup(run),
        tables.summary(run),
        "![Speed of each case beside the fastest peer](../benchmark/results/speed.png)",
        "[benchmark/results/results.md](../benchmark/results/results.md) has the times of every case.",
    )
    _replace_block(
        ROOT / "README.md",
        "speed",
        f"Geometric means on one {run.device}, against the fastest peer of each case. "
        '"Spaced" puts a small kernel between calls, and the floor only reads the same bytes. '
        "These are a few of the suites. [docs/benchmarks.md](docs/benchmarks.md) has the method and all of "
        "them, losses too.",
        tables.headline(run),
    )


def _report_step(run: step_results.Run) -> None:
    _replace_block(PAGE, "step", step_tables.page(run))
    _replace_block(
        ROOT / "README.md",
        "step",
        "A whole greedy step of the library's own decoder, on random INT4 weights:",
        step_tables.headline(run),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.report", description=__doc__)
    parser.parse_args()
    ops, step = RESULTS_FOLDER / "results.json", RESULTS_FOLDER / step_results.FILE_NAME
    if not (ops.is_file() or step.is_file()):
        parser.error(f"{ops} does not exist: run `python -m benchmark` first")
    if ops.is_file():
        _report_ops(Run.load(ops))
    if step.is_file():
        _report_step(step_results.Run.load(step))


if __name__ == "__main__":
    main()
