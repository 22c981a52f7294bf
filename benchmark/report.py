"""Regenerates the chart and the figures in the README and docs from benchmark/results/. Needs no GPU."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmark import chart, generate, losses, tables
from benchmark import compile as compile_report
from benchmark.cases import FAMILIES
from benchmark.conditions import NOT_MEASURED
from benchmark.results import OPS_FOLDER, RESULTS_FOLDER, FamilyResult, path_of
from benchmark.serving import report as serving
from benchmark.step import report as step
from benchmark.sweep import report as sweep
from benchmark.tables import bullets, paragraphs

ROOT = Path(__file__).parents[1]
README, PAGE, COMPILE_PAGE = ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "compile.md"
TRANSFORMERS_PAGE = ROOT / "docs" / "transformers.md"


def _filled(path: Path, **blocks: str) -> str:
    """The page, with each block between its pair of comments."""
    text = path.read_text(encoding="utf-8")
    for name, block in blocks.items():
        begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
        before, found_begin, rest = text.partition(begin)
        _, found_end, after = rest.partition(end)
        if not (found_begin and found_end):
            raise SystemExit(f"{path} must contain {begin} and, after it, {end}")
        text = before + paragraphs((begin, block, end)) + after
    return text


def _ops_headline(families: Sequence[FamilyResult]) -> str:
    """Linear layers by their rows, which the chart does not tell apart."""
    linear = [family for family in families if family.title == FAMILIES["linear"].title]
    devices = " and ".join(sorted({run.device for family in linear for run in family.runs}))
    suites = [suite for family in linear for suite in family.suites if suite.headline]
    card = devices and f"The table is from one {devices}. "
    return paragraphs([tables.speedup_table(suites, with_details=False), card + losses.tally(families)])


def _ops_section(families: Sequence[FamilyResult]) -> str:
    measured = {family.title for family in families}
    absent = ", ".join(f"`{name}`" for name, family in FAMILIES.items() if family.title not in measured)
    note = absent and f"No run has been stored of {absent}."
    return paragraphs([tables.setup(families), note, tables.overview(families)])


def _every_case(families: Sequence[FamilyResult]) -> str:
    return paragraphs([tables.page(families).rstrip(), "## Every loss", losses.every_loss(families)]) + "\n"


def generated_files(ops_folder: Path = OPS_FOLDER) -> dict[Path, str]:
    stored = (FamilyResult.load(family.title, path_of(name, ops_folder)) for name, family in FAMILIES.items())
    ops = [family for family in stored if family.suites]
    return {
        RESULTS_FOLDER / "speed.svg": chart.svg(ops),
        RESULTS_FOLDER / "results.md": _every_case(ops),
        README: _filled(
            README,
            serving=serving.headline(),
            speed=_ops_headline(ops) if ops else NOT_MEASURED,
            step=step.headline(),
        ),
        PAGE: _filled(
            PAGE,
            serving=serving.section(),
            results=_ops_section(ops),
            step=step.section(),
            losses=paragraphs([bullets(serving.losses() + step.losses()), losses.section(ops)]),
            sweep=sweep.section(),
        ),
        COMPILE_PAGE: _filled(COMPILE_PAGE, compile=compile_report.section()),
        TRANSFORMERS_PAGE: _filled(TRANSFORMERS_PAGE, generate=generate.section()),
    }


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmark.report", description=__doc__).parse_args()
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
