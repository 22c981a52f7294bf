"""Regenerates the chart and the figures in the README and docs from benchmark/results/. Needs no GPU."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmark import chart, losses, tables
from benchmark.results import RESULTS_FOLDER, Run
from benchmark.serving.results import ServingRun, saved_runs, serving_table
from benchmark.serving.workload import LOADS
from benchmark.step import results as step_results
from benchmark.step import tables as step_tables

ROOT = Path(__file__).parents[1]
README, PAGE = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"


def _filled(path: Path, **blocks: str) -> str:
    """The page, with each block between its pair of comments."""
    text = path.read_text(encoding="utf-8")
    for name, block in blocks.items():
        begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
        before, found_begin, rest = text.partition(begin)
        _, found_end, after = rest.partition(end)
        if not (found_begin and found_end):
            raise SystemExit(f"{path} must contain {begin} and, after it, {end}")
        text = before + "\n\n".join(filter(None, (begin, block, end))) + after
    return text


def _serving_section(runs: Sequence[ServingRun]) -> str:
    if not runs:
        return "No run has been saved."
    setups = dict.fromkeys(f"one {run.device} on {run.date}" for run in runs)
    return f"{serving_table(runs)}\n\nMeasured on {' and '.join(setups)}."


def _serving_headline(runs: Sequence[ServingRun]) -> str:
    speedups: dict[str, list[float]] = defaultdict(list)
    for run in runs:
        speedups[f"{run.engine} {run.version}"] += map(run.speedup, LOADS[run.weights])
    ranges = " and ".join(
        f"{' to '.join(dict.fromkeys(map(tables.ratio, (min(each), max(each)))))} in {engine}"
        for engine, each in speedups.items()
    )
    return ranges and f"Against the best stock setting, the plugins' speed-up is {ranges}."


def generated_files() -> dict[Path, str]:
    ops = Run.load(RESULTS_FOLDER / "results.json")
    step = step_results.Run.load(RESULTS_FOLDER / step_results.FILE_NAME)
    serving = saved_runs()
    return {
        RESULTS_FOLDER / "speed.svg": chart.svg(ops),
        RESULTS_FOLDER / "results.md": tables.page(ops),
        README: _filled(
            README,
            speed=losses.tally(ops),
            step=step_tables.headline(step),
            serving=_serving_headline(serving),
        ),
        PAGE: _filled(
            PAGE,
            results=f"{tables.setup(ops)}\n\n{tables.summary(ops)}",
            losses=losses.section(ops, step, serving),
            step=step_tables.page(step),
            serving=_serving_section(serving),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.report", description=__doc__)
    parser.parse_args()
    try:
        files = generated_files()
    except FileNotFoundError as error:
        parser.error(f"{error.filename} does not exist: run the benchmarks first")
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
