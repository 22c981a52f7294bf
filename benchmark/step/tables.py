"""A whole-model run as Markdown."""

from benchmark.step.results import Breakdown, Run, Speculated
from benchmark.tables import percent, ratio, table


def _milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _step_rows(run: Run) -> list[dict[str, str]]:
    times = {(s.shape, s.batch, s.engine, s.with_draft): s.milliseconds for s in run.steps}
    floors = {(each.shape, each.batch): each.floor_milliseconds for each in run.breakdowns}

    def row(shape: str, batch: int) -> dict[str, str]:
        ours, theirs = (times.get((shape, batch, engine, False)) for engine in ("decodeops", "vllm"))
        return {
            "Shape": shape,
            "Batch": str(batch),
            "Floor, ms": _milliseconds(floors.get((shape, batch))),
            "decodeops, ms": _milliseconds(ours),
            "vLLM with Marlin, ms": _milliseconds(theirs),
            "Speed-up": ratio(_over(theirs, ours)),
            "Of floor": percent(_over(floors.get((shape, batch)), ours)),
            "Ours with a draft, ms": _milliseconds(times.get((shape, batch, "decodeops", True))),
        }

    return [row(*case) for case in dict.fromkeys((step.shape, step.batch) for step in run.steps)]


def _steps(run: Run) -> str:
    return table(_step_rows(run))


def headline(run: Run) -> str:
    columns = "Shape", "Batch", "decodeops, ms", "vLLM with Marlin, ms", "Speed-up"
    return table([{column: row[column] for column in columns} for row in _step_rows(run)])


def _cells(breakdown: Breakdown) -> dict[str, str]:
    floor_per_byte = breakdown.floor_milliseconds / sum(share.bytes_read for share in breakdown.shares)
    times = {s.part: (s.milliseconds, s.bytes_read * floor_per_byte) for s in breakdown.shares}
    times["Step"] = sum(share.milliseconds for share in breakdown.shares), breakdown.floor_milliseconds
    return {
        part: f"{1000 * time:.0f}" + (f" ({1000 * floor:.0f})" if floor else "")
        for part, (time, floor) in times.items()
    }


def _breakdowns(run: Run) -> str:
    rows: dict[str, dict[str, str]] = {}
    for breakdown in run.breakdowns:
        for part, cell in _cells(breakdown).items():
            row = rows.setdefault(part, {"Microseconds a step (floor)": part})
            row[f"{breakdown.shape}, batch {breakdown.batch}"] = cell
    return table(list(rows.values()))


def _speculation_row(result: Speculated) -> dict[str, str]:
    return {
        "Prompt": result.prompt,
        "Mode": "batch-invariant" if result.batch_invariant else "default",
        "Tokens": str(result.tokens),
        "Plain, tokens/s": f"{result.plain_tokens_per_second:.0f}",
        "Speculating, tokens/s": f"{result.tokens_per_second:.0f}",
        "Speed-up": ratio(result.tokens_per_second / result.plain_tokens_per_second),
        "Drafts accepted": f"{result.accepted} of {result.drafted}",
        "Same tokens": "yes" if result.same_tokens else "no",
    }


def _setup(run: Run) -> str:
    lines = [
        f"- {job}: " + ", ".join(f"`{key}={value}`" for key, value in started.setup.items())
        for job, started in run.jobs.items()
    ]
    lines += [f"- {job} did not finish: {reason}" for job, reason in run.failures.items()]
    if not run.jobs:
        return "\n".join(lines)
    device = next(iter(run.jobs.values())).device
    versions = "; ".join(dict.fromkeys(f"{job.library} {job.version}" for job in run.jobs.values()))
    return "\n".join([f"Measured on one {device} on {run.date}. Versions: {versions}. As loaded:\n", *lines])


def page(run: Run) -> str:
    speculation = table(list(map(_speculation_row, run.speculation)))
    return "\n\n".join(filter(None, (_steps(run), _breakdowns(run), speculation, _setup(run))))
