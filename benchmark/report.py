"""Regenerates the chart and the figures in the README and docs from results.json. Needs no GPU."""

import argparse
from pathlib import Path

from benchmark import chart, tables
from benchmark.results import RESULTS_FOLDER, Run

ROOT = Path(__file__).parents[1]


def _replace_block(path: Path, name: str, *paragraphs: str) -> None:
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    before, found_begin, rest = path.read_text().partition(begin)
    _, found_end, after = rest.partition(end)
    if not (found_begin and found_end):
        raise SystemExit(f"{path} must contain {begin} and, after it, {end}")
    path.write_text(before + "\n\n".join((begin, *paragraphs, end)) + after)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.report", description=__doc__)
    parser.parse_args()
    path = RESULTS_FOLDER / "results.json"
    if not path.is_file():
        parser.error(f"{path} does not exist: run `python -m benchmark` first")
    run = Run.load(path)

    chart.draw(run, RESULTS_FOLDER / "speed.png")
    (RESULTS_FOLDER / "results.md").write_text(tables.page(run))
    _replace_block(
        ROOT / "docs" / "benchmarks.md",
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


if __name__ == "__main__":
    main()
