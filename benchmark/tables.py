"""A run as Markdown tables, padded so that they read as well in a terminal."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from benchmark.results import CONSTANT, INVARIANT, OURS, CaseResult, Run, SuiteResult, geometric_mean

SCRATCH_SUITE = "attention-scaling"
OPTIONS = {CONSTANT: "`constant_weights`", INVARIANT: "`batch_invariant`"}


def table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    widths = [max(3, len(name), *(len(row[name]) for row in rows)) for name in columns]
    rule = ["-" * width if index == 0 else "-" * (width - 1) + ":" for index, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    lines = [columns, rule, *([row[name] for name in columns] for row in rows)] if columns else []
    return "\n".join(map(line, lines))


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def _times(case: CaseResult, contender: str) -> str:
    measurement = case.measurements.get(contender)
    if measurement is None:
        return ""
    if not measurement.ok:
        return measurement.status
    spaced = measurement.spaced_microseconds
    return f"{measurement.microseconds:.1f}" + ("" if spaced is None else f" / {spaced:.1f}")


def _suite_table(run: Run, suite: SuiteResult) -> str:
    def row(case: CaseResult, cost: float | None) -> dict[str, str]:
        cells = {"Case": case.name} | {name: _times(case, name) for name in suite.contenders}
        cells["Speed-up"] = _both_ways(lambda spaced: case.speedup(OURS, spaced))
        cells["Of floor"] = percent(case.share_of_floor(OURS))
        cells["Time over plain"] = ratio(cost) if suite.variant_of else ""
        ours = case.measurements.get(OURS)
        cells["Note"] = ours.note if ours and ours.ok else ""
        if suite.name == SCRATCH_SUITE:
            cells["Scratch bytes"] = f"{ours.scratch_bytes:,}" if ours and ours.ok else ""
        return cells

    return table(list(map(row, suite.cases, run.costs(suite, OURS))))


def _first_cells(suite: SuiteResult, contender: str, counted: int) -> dict[str, str]:
    return {
        "Suite": suite.title + (f", {OPTIONS[contender]}" if contender in OPTIONS else ""),
        "Cases": str(counted) if counted == len(suite.cases) else f"{counted} of {len(suite.cases)}",
    }


def _both_ways(figure: Callable[[bool], float | None]) -> str:
    """Back to back, and spaced."""
    return " / ".join(filter(None, (ratio(figure(spaced)) for spaced in (False, True))))


def _summary_row(suite: SuiteResult) -> dict[str, str]:
    def speedups(contender: str, spaced: bool) -> list[float]:
        return [speedup for case in suite.cases if (speedup := case.speedup(contender, spaced))]

    def shares(contender: str) -> list[float]:
        return [share for case in suite.cases if (share := case.share_of_floor(contender))]

    constant = _both_ways(lambda spaced: geometric_mean(speedups(CONSTANT, spaced)))
    return _first_cells(suite, OURS, len(speedups(OURS, False) or shares(OURS))) | {
        "Speed-up": _both_ways(lambda spaced: geometric_mean(speedups(OURS, spaced))),
        "Worst case": _both_ways(lambda spaced: min(speedups(OURS, spaced), default=None)),
        "Of floor": percent(geometric_mean(shares(OURS))),
        f"With {OPTIONS[CONSTANT]}": constant or percent(geometric_mean(shares(CONSTANT))),
    }


def _cost_row(run: Run, suite: SuiteResult, contender: str) -> dict[str, str]:
    costs = list(filter(None, run.costs(suite, contender)))
    return _first_cells(suite, contender, len(costs)) | {
        "Time over plain": _both_ways(lambda spaced: geometric_mean(run.costs(suite, contender, spaced))),
        "Worst case": ratio(max(costs, default=None)),
    }


def summary(run: Run) -> str:
    """One table against the peers and the floor, and one of what variants and batch invariance cost."""
    speeds, costs = [], []
    for suite in run.suites:
        for contender in suite.contenders:
            if contender == INVARIANT or (contender == OURS and suite.variant_of):
                costs.append(_cost_row(run, suite, contender))
            elif contender == OURS:
                speeds.append(_summary_row(suite))
    return "\n\n".join(filter(None, (table(speeds), table(costs))))


def _absences(suite: SuiteResult) -> str:
    cases = defaultdict(list)
    for case in suite.cases:
        for contender, measurement in case.measurements.items():
            if not measurement.ok:
                cases[contender, measurement.status, measurement.note].append(case.name)
    return "\n".join(
        f"- {contender} {status} ({'all' if len(names) == len(suite.cases) else ', '.join(names)}): {note}"
        for (contender, status, note), names in cases.items()
    )


def setup(run: Run) -> str:
    versions = "; ".join(f"{library} {version}" for library, version in run.versions.items())
    return f"Measured on one {run.device} on {run.date}. Versions: {versions}."


def page(run: Run) -> str:
    """Every case, and then the summary, so that a terminal ends on it."""
    parts = ["# Every case", 'Microseconds per call, as "back to back / spaced".']
    for suite in run.suites:
        parts += [f"## {suite.title}", _suite_table(run, suite), _absences(suite)]
    return "\n\n".join(filter(None, (*parts, "## Summary", summary(run), setup(run)))) + "\n"
