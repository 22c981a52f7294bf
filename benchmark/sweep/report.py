"""A sweep's cliffs as Markdown."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmark.conditions import NOT_MEASURED
from benchmark.results import RESULTS_FOLDER
from benchmark.sweep.cliffs import THRESHOLD, Cliff, find_cliffs
from benchmark.sweep.results import FILE_NAME, SweepRun
from benchmark.tables import ratio, table

MOST_SIZES_NAMED = 6


def _slow_calls(cliffs: Sequence[Cliff]) -> str:
    curve, sizes = cliffs[0].curve, [str(size) for size in sorted({cliff.slow.size for cliff in cliffs})]
    named = ", ".join(sizes[:MOST_SIZES_NAMED])
    more = f" and {len(sizes) - MOST_SIZES_NAMED} more" if len(sizes) > MOST_SIZES_NAMED else ""
    return f"{curve.option + ', at ' if curve.option else ''}{curve.axis} = {named}{more}"


def _row(cliffs: Sequence[Cliff]) -> dict[str, str]:
    curve, slow, fast = worst = max(cliffs, key=lambda cliff: cliff.height)
    at = "".join(f", {axis} = {size}" for axis, size in curve.fixed.items())
    return {
        "Op": curve.sweep,
        "Slow with": _slow_calls(cliffs),
        "Worst": ratio(worst.height),
        "Which is": f"{slow.size} against {'the plain call' if curve.option else fast.size}{at}",
        "Microseconds": f"{slow.microseconds:.1f} against {fast.microseconds:.1f}",
    }


def page(run: SweepRun) -> str:
    """A row for each axis or option of a sweep that has cliffs."""
    cliffs, groups = find_cliffs(run.curves), defaultdict(list)
    for cliff in cliffs:
        groups[cliff.curve.sweep, cliff.curve.axis, cliff.curve.option].append(cliff)
    calls = sum(len(curve.points) for curve in run.curves)
    ops = len({curve.sweep.partition(",")[0] for curve in run.curves})
    tally = f"Of {calls:,} calls to {ops} ops, {len(cliffs)} take over {THRESHOLD}x the time of a neighbour."
    return "\n\n".join(
        filter(None, (tally, table(list(map(_row, groups.values()))), run.conditions.sentence()))
    )


def section(folder: Path = RESULTS_FOLDER) -> str:
    return page(SweepRun.load(folder / FILE_NAME)) if (folder / FILE_NAME).exists() else NOT_MEASURED
