"""Where the results show a peer to be faster, as Markdown."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmark.results import OURS, Run, SuiteResult
from benchmark.serving.results import ServingRun
from benchmark.serving.workload import LOADS
from benchmark.step import results as step_results
from benchmark.tables import ratio, table


class _Loss(NamedTuple):
    speedup: float
    case: str
    peer: str


def _is_loss(speedup: float) -> bool:
    """One that would be printed as 1.00x is a tie."""
    return round(speedup, 2) < 1


def _losses(suite: SuiteResult, spaced: bool = False) -> list[_Loss]:
    """The worst comes first."""
    return sorted(
        _Loss(speedup, case.name, str(case.best_peer(spaced)))
        for case in suite.cases
        if (speedup := case.speedup(OURS, spaced)) and _is_loss(speedup)
    )


def _table(suites: Sequence[SuiteResult], spaced: bool) -> str:
    def row(suite: SuiteResult) -> dict[str, str]:
        losses = _losses(suite, spaced)
        return {
            "Suite": suite.title,
            "Cases lost": f"{len(losses)} of {len(suite.cases)}",
            "Worst": ratio(losses[0].speedup),
            "In": losses[0].case,
            "To": losses[0].peer,
        }

    losers = [suite for suite in suites if _losses(suite, spaced)]
    return table(list(map(row, sorted(losers, key=lambda suite: _losses(suite, spaced)[0]))))


def tally(run: Run) -> str:
    raced = [case for suite in run.suites for case in suite.cases if case.speedup(OURS)]
    lost = sum(len(_losses(suite)) for suite in run.suites)
    return f"Of the {len(raced)} cases that a peer can run, a peer is faster in {lost}, back to back."


def _failures(run: Run) -> Iterator[str]:
    for suite in run.suites:
        for case in suite.cases:
            if (ours := case.measurements.get(OURS)) and not ours.ok:
                yield f"{suite.title}, {case.name}: no time ({ours.status}: {ours.note})."


def _in_models(run: step_results.Run) -> Iterator[str]:
    ours = {(s.shape, s.batch): s.milliseconds for s in run.steps if s.engine == OURS and not s.with_draft}
    for step in run.steps:
        time = ours.get((step.shape, step.batch))
        if step.engine != OURS and time and _is_loss(speedup := step.milliseconds / time):
            yield f"A step of {step.shape} at batch {step.batch}: {ratio(speedup)} against {step.engine}."
    for result in run.speculation:
        if _is_loss(speedup := result.tokens_per_second / result.plain_tokens_per_second):
            mode = ", batch-invariant" if result.batch_invariant else ""
            yield f'Speculation on "{result.prompt}"{mode}: {ratio(speedup)} against plain decoding.'


def _in_engine(run: ServingRun) -> Iterator[str]:
    for load in LOADS[run.weights]:
        if _is_loss(speedup := run.speedup(load)):
            yield f"The plugin in {run.engine}, {run.weights}, {load.name}: {ratio(speedup)} against stock."


def section(ops: Run, step: step_results.Run, serving: Sequence[ServingRun]) -> str:
    parts = [tally(ops), _table(ops.suites, spaced=False)]
    if spaced := _table([suite for suite in ops.suites if not _losses(suite)], spaced=True):
        parts += ["These suites lose only when spaced:", spaced]
    others = [*_failures(ops), *_in_models(step), *(line for run in serving for line in _in_engine(run))]
    parts.append("\n".join(f"- {line}" for line in others))
    return "\n\n".join(filter(None, parts))
