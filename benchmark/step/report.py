"""The times of the library's own decoder as Markdown, beside those of the engines' stock servers."""

from collections.abc import Sequence
from pathlib import Path

from benchmark.conditions import NOT_MEASURED
from benchmark.results import RESULTS_FOLDER, is_loss
from benchmark.serving.results import ServingRun, saved_runs
from benchmark.serving.workload import uniform_batch
from benchmark.step.results import FILE_NAME, Speculated, Step, StepRun
from benchmark.step.workload import LONG_CONTEXT, MEAN_CONTEXT
from benchmark.tables import percent, ratio, table


def _stock_server(run: StepRun, step: Step, serving: Sequence[ServingRun]) -> tuple[float, str] | None:
    """The best time of any stock server for the same step on the same kind of GPU, and its engine."""
    load, wanted = uniform_batch(step.batch).name, (step.shape, step.weights, run.conditions.device)
    times = [
        (each.time(load, each.best_stock(load)), each.title)
        for each in serving
        if (each.shape, each.weights, each.conditions.device) == wanted
        and not each.variations
        and load in each.steps
    ]
    return min(times, default=None)


def _beside(separate: float | None, ours: float | None) -> str:
    return f"{separate:.3f} ({ratio(separate / ours)})" if separate and ours else ""


def _step_row(run: StepRun, step: Step, serving: Sequence[ServingRun]) -> dict[str, str]:
    stock = _stock_server(run, step, serving)
    return {
        "Shape": step.shape,
        "Weights": step.weights,
        "Batch": str(step.batch),
        "Our bare loop, ms": f"{step.milliseconds:.3f}",
        "Bound, ms": f"{step.bound_milliseconds:.2f}",
        "Of bound": percent(step.bound_milliseconds / step.milliseconds),
        "Separate kernels, ms": _beside(step.separate_milliseconds, step.milliseconds),
        f"At {LONG_CONTEXT:,} tokens, ms": f"{step.long_milliseconds:.3f}" if step.long_milliseconds else "",
        "Separate kernels there, ms": _beside(step.long_separate_milliseconds, step.long_milliseconds),
        "With a draft, ms": f"{step.with_draft_milliseconds:.2f}",
        "Finding no draft": "" if step.unmatched_cost is None else f"{step.unmatched_cost:+.1%}",
        "A whole stock server, ms": f"{stock[0]:.2f} ({stock[1]})" if stock else "",
        "Whole server over bare loop": ratio(stock and stock[0] / step.milliseconds),
    }


def _breakdowns(run: StepRun) -> str:
    def row(step: Step) -> dict[str, str]:
        cells = {"Microseconds a step (bound)": f"{step.shape}, {step.weights}, batch {step.batch}"}
        for share in step.shares:
            least = f" ({1000 * share.bound_milliseconds:.0f})" if share.bound_milliseconds else ""
            cells[share.part] = f"{round(1000 * share.milliseconds)}{least}"
        return cells

    return table([row(step) for step in run.steps if step.batch == run.steps[0].batch])


def _speculation_row(run: StepRun, result: Speculated) -> dict[str, str]:
    return {
        f"Prompt to {run.speculating_model}": result.prompt,
        "Mode": "batch-invariant" if result.batch_invariant else "default",
        "Tokens": str(result.tokens),
        "Plain, tokens/s": f"{result.plain_tokens_per_second:.0f}",
        "Speculating, tokens/s": f"{result.tokens_per_second:.0f}",
        "Speed-up": ratio(result.speedup),
        "Drafts accepted": f"{result.accepted} of {result.drafted}",
        "Same tokens": "yes" if result.same_tokens else "no",
    }


def page(run: StepRun, serving: Sequence[ServingRun]) -> str:
    steps = table([_step_row(run, step, serving) for step in run.steps])
    speculation = table([_speculation_row(run, result) for result in run.speculation])
    return "\n\n".join(filter(None, (steps, _breakdowns(run), speculation, run.conditions.sentence())))


def _stored(folder: Path) -> StepRun | None:
    return StepRun.load(folder / FILE_NAME) if (folder / FILE_NAME).exists() else None


def section(folder: Path = RESULTS_FOLDER) -> str:
    return page(run, saved_runs(folder)) if (run := _stored(folder)) else NOT_MEASURED


def headline(folder: Path = RESULTS_FOLDER) -> str:
    """The first shape at its smallest batch."""
    if not (run := _stored(folder)) or not run.steps:
        return NOT_MEASURED
    step = run.steps[0]
    text = (
        f"The library's own decoder takes {step.milliseconds:.2f} ms for an INT4 step of {step.shape} "
        f"at batch {step.batch} on one {run.conditions.device}"
    )
    if not (stock := _stock_server(run, step, saved_runs(folder))):
        return f"{text}, as a bare decode loop."
    return (
        f"{text}, against {stock[0]:.2f} ms in stock {stock[1]}. That compares a bare decode loop with "
        "a whole server, which also schedules requests and pages its cache."
    )


def losses(folder: Path = RESULTS_FOLDER) -> list[str]:
    if not (run := _stored(folder)):
        return []
    lines, serving = [], saved_runs(folder)
    for step in run.steps:
        name = f"A step of {step.shape} in {step.weights} at batch {step.batch}"
        if (stock := _stock_server(run, step, serving)) and is_loss(speedup := stock[0] / step.milliseconds):
            lines.append(f"{name}: {ratio(speedup)} against {stock[1]}.")
        for context, separate, ours in (
            (MEAN_CONTEXT, step.separate_milliseconds, step.milliseconds),
            (LONG_CONTEXT, step.long_separate_milliseconds, step.long_milliseconds),
        ):
            if separate and ours and is_loss(separate / ours):
                lines.append(
                    f"{name} and {context:,} tokens: {ratio(separate / ours)} against the separate kernels."
                )
    for result in run.speculation:
        if is_loss(result.speedup):
            mode = ", batch-invariant" if result.batch_invariant else ""
            lines.append(
                f'Speculation on "{result.prompt}"{mode}: {ratio(result.speedup)} against plain decoding.'
            )
    return lines
