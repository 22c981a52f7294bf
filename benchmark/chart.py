"""A chart of the headline suites: the speed of a case relative to the floor, ours beside the best peer."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from benchmark.results import OURS, Run, SuiteResult

COLUMNS = 3
BAR_HEIGHT = 0.4
OUR_COLOUR, PEER_COLOUR = "#1b6ec2", "#b4b9c0"


def _draw_suite(axes: Axes, suite: SuiteResult) -> None:
    for row, case in enumerate(suite.cases):
        peer, speedup = case.best_peer(), case.speedup(OURS)
        bars = [
            (OURS, -0.5, OUR_COLOUR, f"{speedup:.2f}x" if speedup else ""),
            (peer, 0.5, PEER_COLOUR, peer),
        ]
        for contender, offset, colour, label in bars:
            if contender and (share := case.share_of_floor(contender)):
                bar = axes.barh(row + offset * BAR_HEIGHT, share, BAR_HEIGHT, color=colour)
                axes.bar_label(bar, [label or ""], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_title(suite.title, fontsize=10, loc="left")
    axes.set_yticks(range(len(suite.cases)), [case.name for case in suite.cases])
    axes.set_ylim(max(len(suite.cases), 4) - 0.4, -0.6)
    axes.set_xlim(0, max(1.2, 1.1 * axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(run: Run, path: Path) -> None:
    suites = [suite for suite in run.suites if suite.headline]
    if not suites:
        return
    rows = [suites[start : start + COLUMNS] for start in range(0, len(suites), COLUMNS)]
    inches = [0.26 * max(4, *(len(suite.cases) for suite in row)) for row in rows]
    figure = Figure(figsize=(13, sum(inches) + 0.6 * len(rows) + 0.8), layout="constrained")
    grid = figure.add_gridspec(len(rows), COLUMNS, height_ratios=inches)
    for index, suite in enumerate(suites):
        _draw_suite(figure.add_subplot(grid[divmod(index, COLUMNS)]), suite)
    figure.suptitle(f"Speed as a share of a kernel that only reads the same bytes, on one {run.device}")
    legend = [
        Patch(color=OUR_COLOUR, label=OURS),
        Patch(color=PEER_COLOUR, label="fastest peer of each case"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
