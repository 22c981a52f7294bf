"""Results as Markdown tables, padded so that they read as well in a terminal."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter

from benchmark import bound
from benchmark.results import OURS, CaseResult, FamilyResult, Run, SuiteResult, geometric_mean, is_loss

SCRATCH_SUITE = "attention-scaling"

Figure = Callable[[CaseResult], float | None]
_speedup: Figure = attrgetter("speedup")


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


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _time(case: CaseResult, contender: str) -> str:
    measurement = case.measurements.get(contender)
    if measurement is None:
        return ""
    return f"{measurement.microseconds:.1f}" if measurement.ok else measurement.status


def _rate(case: CaseResult) -> str:
    """Ours, in the unit of whichever sets the bound."""
    microseconds = case.time()
    if not microseconds:
        return ""
    if case.bound_microseconds and case.bound_microseconds > 1.001 * bound.memory_microseconds(
        case.bytes_moved
    ):
        return f"{case.flops / microseconds / 1e6:.0f} TFLOPS"
    return f"{case.bytes_moved / microseconds / 1e3:.0f} GB/s" if case.bytes_moved else ""


def _cases_table(family: FamilyResult, suite: SuiteResult) -> str:
    def row(case: CaseResult) -> dict[str, str]:
        ours = case.measurements.get(OURS)
        cells = {"Case": case.name} | {name: _time(case, name) for name in suite.contenders}
        cells["Speed-up"] = ratio(case.speedup)
        cells["Time over plain"] = ratio(family.cost(suite, case)) if suite.variant_of else ""
        cells["Bound"] = f"{case.bound_microseconds:.1f}" if case.bound_microseconds else ""
        cells["Of bound"] = percent(case.share_of_bound)
        cells["Ours"] = _rate(case)
        cells["Note"] = ours.note if ours and ours.ok else ""
        if suite.name == SCRATCH_SUITE:
            cells["Scratch bytes"] = f"{ours.scratch_bytes or 0:,}" if ours and ours.ok else ""
        return cells

    return table(list(map(row, suite.cases)))


def _absences(suite: SuiteResult) -> str:
    cases = defaultdict(list)
    for case in suite.cases:
        for contender, measurement in case.measurements.items():
            if not measurement.ok:
                cases[f"{contender}, {measurement.status}", measurement.note].append(case.name)
            elif measurement.untimed:
                cases[f"{contender}, without some settings", measurement.untimed].append(case.name)
    return bullets(
        f"{what}, in {len(names)} of {len(suite.cases)} cases: {note}"
        for (what, note), names in cases.items()
    )


def _mean(cases: Sequence[CaseResult], figure: Figure) -> str:
    """Where decodeops has no time at all, the reason. Where only some cases count, how many."""
    known = list(filter(None, map(figure, cases)))
    if known:
        return ratio(geometric_mean(known)) + (
            f" ({len(known)} of {len(cases)})" if len(known) < len(cases) else ""
        )
    statuses = {case.measurements[OURS].status for case in cases if OURS in case.measurements}
    return ", ".join(sorted(statuses - {"ok"}))


def _means_by_column(suite: SuiteResult, columns: Sequence[str], figure: Figure) -> dict[str, str]:
    return {name: _mean([case for case in suite.cases if case.column == name], figure) for name in columns}


def _columns(suites: Sequence[SuiteResult]) -> list[str]:
    return list(dict.fromkeys(case.column for suite in suites for case in suite.cases if case.column))


def lost(suite: SuiteResult) -> list[CaseResult]:
    """The worst comes first."""
    cases = (case for case in suite.cases if case.speedup and is_loss(case.speedup))
    return sorted(cases, key=attrgetter("speedup"))


def _loss_cells(suite: SuiteResult) -> dict[str, str]:
    cases = lost(suite)
    return {
        "Lost": f"{len(cases)} of {len(suite.cases)}" if cases else "",
        "Worst loss": f"{cases[0].name}, to {cases[0].best_peer}" if cases else "",
    }


def _details(suite: SuiteResult) -> dict[str, str]:
    winners = Counter(case.best_peer for case in suite.cases if case.best_peer)
    return {
        "All": _mean(suite.cases, _speedup),
        "Worst": ratio(min(suite.speedups, default=None)),
        **_loss_cells(suite),
        "Of bound": percent(geometric_mean(case.share_of_bound for case in suite.cases)),
        "Fastest peers": ", ".join(name for name, _ in winners.most_common()),
    }


def speedup_table(suites: Sequence[SuiteResult], with_details: bool = True) -> str:
    def row(suite: SuiteResult) -> dict[str, str]:
        means = _means_by_column(suite, _columns(suites), _speedup)
        return {"Suite": suite.title} | means | (_details(suite) if with_details else {})

    return table(list(map(row, suites)))


def _cost_table(family: FamilyResult, suites: Sequence[SuiteResult]) -> str:
    def row(suite: SuiteResult) -> dict[str, str]:
        cost = partial(family.cost, suite)
        cells = _means_by_column(suite, _columns(suites), cost)
        worst = max(filter(None, map(cost, suite.cases)), default=None)
        return {
            "Time over plain": suite.title,
            **cells,
            "All": _mean(suite.cases, cost),
            "Worst": ratio(worst),
            **_loss_cells(suite),
        }

    return table(list(map(row, suites)))


def summary(family: FamilyResult) -> str:
    """Speed-ups of the suites without columns and of those with them, and then the variants' costs."""
    plain = [suite for suite in family.suites if not suite.variant_of]
    return paragraphs(
        [
            speedup_table([suite for suite in plain if not _columns([suite])]),
            speedup_table([suite for suite in plain if _columns([suite])]),
            _cost_table(family, [suite for suite in family.suites if suite.variant_of]),
        ]
    )


def summaries(families: Sequence[FamilyResult]) -> str:
    return paragraphs(part for family in families for part in (f"### {family.title}", summary(family)))


def overview(families: Sequence[FamilyResult]) -> str:
    """The summaries, in which the families that have neither columns nor variants share one table."""
    detailed, rows = [], []
    for family in families:
        if _columns(family.suites) or any(suite.variant_of for suite in family.suites):
            detailed.append(family)
        else:
            rows += [{"Family": family.title, "Suite": each.title} | _details(each) for each in family.suites]
    return paragraphs([summaries(detailed), "### Other ops" if rows else "", table(rows)])


def setup(families: Sequence[FamilyResult]) -> str:
    def sentence(run: Run) -> str:
        versions = "; ".join(f"{library} {version}" for library, version in sorted(run.versions.items()))
        return f"Measured on one {run.device} on {run.began.split()[0]}. Versions: {versions}."

    titles: dict[str, list[str]] = {}
    for family in families:
        for text in dict.fromkeys(map(sentence, family.runs)):
            titles.setdefault(text, []).append(family.title)
    if len(titles) == 1:
        return next(iter(titles))
    return bullets(f"**{'; '.join(names)}.** {text}" for text, names in titles.items())


def page(families: Sequence[FamilyResult]) -> str:
    """Every case, and then the summary, so that a terminal ends on it."""
    parts = ["# Every case", "Times are in microseconds, and include the small kernel after each call."]
    for family in families:
        for suite in family.suites:
            parts += [f"## {family.title}: {suite.title}", _cases_table(family, suite), _absences(suite)]
    return paragraphs([*parts, "## Summary", summaries(families), setup(families)]) + "\n"
