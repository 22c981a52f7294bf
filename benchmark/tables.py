"""A run as Markdown tables, padded so that they read as well in a terminal."""

from collections import defaultdict
from collections.abc import Sequence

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
        speedups = (ratio(case.speedup(OURS, spaced)) for spaced in (False, True))
        cells["Speed-up"] = " / ".join(filter(None, speedups))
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


def _summary_row(suite: SuiteResult, contender: str) -> dict[str, str]:
    speedups = [case.speedup(contender) for case in suite.cases]
    spaced = [case.speedup(contender, spaced=True) for case in suite.cases]
    shares = [case.share_of_floor(contender) for case in suite.cases]
    counted = sum(ratio is not None for ratio in speedups) or sum(share is not None for share in shares)
    return _first_cells(suite, contender, counted) | {
        "Speed-up": ratio(geometric_mean(speedups)),
        "Worst case": ratio(min(filter(None, speedups), default=None)),
        "Spaced": ratio(geometric_mean(spaced)),
        "Worst spaced": ratio(min(filter(None, spaced), default=None)),
        "Of floor": percent(geometric_mean(shares)),
    }


def _cost_row(run: Run, suite: SuiteResult, contender: str) -> dict[str, str]:
    costs = list(filter(None, run.costs(suite, contender)))
    return _first_cells(suite, contender, len(costs)) | {
        "Time over plain": ratio(geometric_mean(costs)),
        "Worst case": ratio(max(costs, default=None)),
        "Spaced": ratio(geometric_mean(run.costs(suite, contender, spaced=True))),
    }


def summary(run: Run) -> str:
    """One table against the peers and the floor, and one of what variants and batch invariance cost."""
    speeds, costs = [], []
    for suite in run.suites:
        for contender in suite.contenders:
            if contender == INVARIANT or (contender == OURS and suite.variant_of):
                costs.append(_cost_row(run, suite, contender))
            elif contender in (OURS, CONSTANT):
                speeds.append(_summary_row(suite, contender))
    return "\n\n".join(filter(None, (table(speeds), table(costs))))


def headline(run: Run) -> str:
    """Plain calls only, without any option."""
    return table([_summary_row(suite, OURS) for suite in run.suites if suite.headline])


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
