"""Where the results show a peer to be faster, or leave a comparison open, as Markdown."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchmark.case import count
from benchmark.results import NOISE, OURS, FamilyResult, SuiteResult, is_loss
from benchmark.tables import bullets, lost, paragraphs, ratio, table


def _suites(families: Sequence[FamilyResult]) -> list[SuiteResult]:
    return [suite for family in families for suite in family.suites]


def _losers(families: Sequence[FamilyResult]) -> list[SuiteResult]:
    return sorted(filter(lost, _suites(families)), key=lambda suite: min(suite.speedups))


def tally(families: Sequence[FamilyResult]) -> str:
    cases = [case for suite in _suites(families) for case in suite.cases if case.best_peer]
    speedups = [case.speedup for case in cases if case.speedup]
    losses = list(filter(is_loss, speedups))
    clearly = sum(speedup < 1 - NOISE for speedup in losses)
    text = (
        f"Of the {len(speedups)} cases that both decodeops and a peer run, a peer is faster in "
        f"{len(losses)}, and in {clearly} of them by more than the {NOISE:.0%} that noise can explain."
    )
    unmatched = len(cases) - len(speedups)
    return text + (
        f" Peers run {count(unmatched, 'more case')} that decodeops does not." if unmatched else ""
    )


def _gaps(suite: SuiteResult) -> Iterator[str]:
    """Cases that decodeops has no time for, and peers that should have had one."""
    gaps: Counter[str] = Counter()
    for case in suite.cases:
        for name, measurement in case.measurements.items():
            if name == OURS and not measurement.ok:
                gaps[f"{OURS} has no time ({measurement.status}: {measurement.note})"] += 1
            elif measurement.status not in ("ok", "refused"):
                gaps[f"{name} has no time ({measurement.status})"] += 1
            elif measurement.untimed:
                gaps[f"{name} has no time for some of its settings"] += 1
    for gap, cases in gaps.items():
        yield f"{suite.title}: in {cases} of {len(suite.cases)} cases {gap}."


def section(families: Sequence[FamilyResult]) -> str:
    """The count of the losses, and what was not compared. The summaries have each suite's worst loss."""
    gaps = bullets([line for suite in _suites(families) for line in _gaps(suite)])
    introduction = gaps and "These comparisons are incomplete:"
    return paragraphs([tally(families), introduction, gaps])


def every_loss(families: Sequence[FamilyResult]) -> str:
    rows = [
        {"Suite": suite.title, "Case": case.name, "Speed-up": ratio(case.speedup), "To": str(case.best_peer)}
        for suite in _losers(families)
        for case in lost(suite)
    ]
    return table(rows)
