"""The times of a sweep, and their JSON form."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmark.conditions import Conditions

FILE_NAME = "sweep.jsonl"


class Point(NamedTuple):
    size: int
    microseconds: float
    bound: float  # In microseconds too. It measures the call's work


class Curve(NamedTuple):
    """The times of a `Series`."""

    sweep: str
    axis: str
    fixed: dict[str, int]
    option: str
    points: list[Point]


@dataclass
class SweepRun:
    conditions: Conditions
    curves: list[Curve]

    def save(self, path: Path) -> None:
        """A line for the conditions, and one for each curve."""
        lines = [self.conditions._asdict(), *(curve._asdict() for curve in self.curves)]
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    @classmethod
    def load(cls, path: Path) -> "SweepRun":
        conditions, *curves = map(json.loads, path.read_text().splitlines())
        return cls(
            Conditions(**conditions),
            [Curve(**c | {"points": [Point(*p) for p in c["points"]]}) for c in curves],
        )
