"""The README's chart, as SVG: each case's speed-up in the headline suites, and in those that lose most."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from benchmark.results import FamilyResult, SuiteResult, geometric_mean
from benchmark.tables import ratio

WORST_SUITES = 3
WIDTH, MARGIN, HEADER, ROW = 860, 16, 84, 24
PLOT_LEFT, PLOT_RIGHT, MEAN_COLUMN, WORST_COLUMN = 330, 710, 780, 844
INK, FAINT, GRID, WIN, LOSS = "#1f2328", "#59636e", "#d8dee4", "#1b6ec2", "#d1590a"


@dataclass
class _Axis:
    """Logarithmic, so that half as fast is as far from 1x as twice as fast. Its ends are powers of two."""

    lowest: int
    highest: int

    def x(self, speedup: float) -> float:
        share = (math.log2(speedup) - self.lowest) / (self.highest - self.lowest)
        return round(PLOT_LEFT + share * (PLOT_RIGHT - PLOT_LEFT), 1)


def _mean(suite: SuiteResult) -> float:
    return geometric_mean(suite.speedups) or 1


def _groups(families: Sequence[FamilyResult]) -> dict[str, list[SuiteResult]]:
    raced = {family.title: [suite for suite in family.suites if suite.speedups] for family in families}
    groups = {title: [suite for suite in suites if suite.headline] for title, suites in raced.items()}
    others = (suite for suites in raced.values() for suite in suites if not suite.headline)
    losers = sorted((suite for suite in others if _mean(suite) < 1), key=_mean)
    groups["Of the other suites, those that lose most"] = losers[:WORST_SUITES]
    return {title: group for title, group in groups.items() if group}


def _text(x: float, y: float, text: str, fill: str = INK, anchor: str = "start", weight: int = 400) -> str:
    style = f'fill="{fill}" text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x}" y="{y + 4}" {style}>{escape(text)}</text>'


def _grid(axis: _Axis, bottom: int) -> Iterator[str]:
    for power in range(axis.lowest, axis.highest + 1):
        x = axis.x(2**power)
        yield f'<path d="M{x} {HEADER - ROW // 2}V{bottom}" stroke="{GRID if power else FAINT}"/>'
        yield _text(x, HEADER - ROW, f"{2**power:g}x", FAINT, "middle")
    yield _text(MEAN_COLUMN, HEADER - ROW, "Mean", FAINT, "end")
    yield _text(WORST_COLUMN, HEADER - ROW, "Worst", FAINT, "end")


def _row(suite: SuiteResult, axis: _Axis, y: int) -> Iterator[str]:
    yield _text(MARGIN, y, suite.title)
    for speedup in suite.speedups:
        colour = WIN if speedup >= 1 else LOSS
        yield f'<circle cx="{axis.x(speedup)}" cy="{y}" r="4" fill="{colour}" opacity="0.45"/>'
    yield f'<path d="M{axis.x(_mean(suite))} {y - 8}v16" stroke="{INK}" stroke-width="2"/>'
    yield _text(MEAN_COLUMN, y, ratio(_mean(suite)), anchor="end", weight=700)
    yield _text(WORST_COLUMN, y, ratio(min(suite.speedups)), anchor="end")


def svg(families: Sequence[FamilyResult]) -> str:
    groups = _groups(families)
    devices = " and ".join(dict.fromkeys(f"one {run.device}" for family in families for run in family.runs))
    powers = [math.log2(each) for group in groups.values() for suite in group for each in suite.speedups]
    axis = _Axis(math.floor(min([-1, *powers])), math.ceil(max([1, *powers])))
    rows, y = [], HEADER
    for title, group in groups.items():
        rows.append(_text(MARGIN, y, title, weight=700))
        for suite in group:
            y += ROW
            rows += _row(suite, axis, y)
        y += ROW + ROW // 2

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',  # It must be legible on a dark page too
        _text(
            MARGIN,
            18,
            f"Speed-up over the fastest peer of each case, on {devices or 'no GPU yet'}",
            weight=700,
        ),
        _text(MARGIN, 36, "A dot is one case, and the bar is the geometric mean.", FAINT),
        *_grid(axis, y - ROW),
        *rows,
        "</svg>\n",
    ]
    return "\n".join(parts)
