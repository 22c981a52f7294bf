"""Finds the calls that take much longer than a neighbouring size, or than the plain call."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from benchmark.sweep.results import Curve, Point

THRESHOLD = 1.4
NEIGHBOURHOOD = 1.5  # The largest ratio of two sizes that are compared, unless they are one apart


class Cliff(NamedTuple):
    curve: Curve
    slow: Point
    fast: Point  # A neighbour on the same curve. For an option's curve, the plain call of the same size

    @property
    def height(self) -> float:
        """The ratio of the times, less what more work explains. Less work need not take less time."""
        return self.slow.microseconds / self.fast.microseconds / max(1, self.slow.bound / self.fast.bound)


def _span(cliff: Cliff) -> range:
    low, high = sorted((cliff.slow.size, cliff.fast.size))
    return range(low, high)


def _between_sizes(curve: Curve) -> Iterator[Cliff]:
    pairs = [Cliff(curve, slow, fast) for slow, fast in permutations(curve.points, 2)]
    close = [p for p in pairs if _span(p).stop <= max(_span(p).start * NEIGHBOURHOOD, _span(p).start + 1)]
    # A step in the curve shows between every pair of sizes around it. Only the closest pair is reported.
    found: list[Cliff] = []
    for cliff in sorted(
        (pair for pair in close if pair.height > THRESHOLD), key=lambda pair: len(_span(pair))
    ):
        span = _span(cliff)
        if not any(
            other.slow == cliff.slow or (span.start <= _span(other).start and _span(other).stop <= span.stop)
            for other in found
        ):
            found.append(cliff)
    yield from sorted(found, key=lambda cliff: cliff.slow.size)


def _over_plain(curve: Curve, curves: Sequence[Curve]) -> Iterator[Cliff]:
    plain = next(c for c in curves if (c.sweep, c.axis, c.option) == (curve.sweep, curve.axis, ""))
    by_size = {point.size: point for point in plain.points}
    pairs = (Cliff(curve, point, by_size[point.size]) for point in curve.points)
    yield from (pair for pair in pairs if pair.height > THRESHOLD)


def find_cliffs(curves: Sequence[Curve]) -> list[Cliff]:
    return [
        cliff
        for curve in curves
        for cliff in (_over_plain(curve, curves) if curve.option else _between_sizes(curve))
    ]
