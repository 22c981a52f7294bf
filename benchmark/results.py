"""The results of a run, their JSON form, and the summaries drawn from them."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

RESULTS_FOLDER = Path(__file__).parent / "results"
FLOOR = "floor"
OURS = "decodeops"
CONSTANT = "decodeops-constant"
INVARIANT = "decodeops-invariant"


def is_ours(contender: str) -> bool:
    return contender.startswith(OURS)


def is_peer(contender: str) -> bool:
    return contender != FLOOR and not is_ours(contender)


@dataclass
class Measurement:
    status: str  # ok, wrong, refused, missing, failed, crashed or skipped
    note: str = ""  # the fastest setting, or what went wrong
    microseconds: float | None = None
    spaced_microseconds: float | None = None  # a call and the small kernel that follows it
    error: float | None = None
    scratch_bytes: int | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass
class CaseResult:
    name: str
    bytes_moved: int
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def time(self, contender: str | None, spaced: bool = False) -> float | None:
        """The time of a result that passed its check."""
        measurement = self.measurements.get(contender or "")
        if measurement is None or not measurement.ok:
            return None
        return measurement.spaced_microseconds if spaced else measurement.microseconds

    def best_peer(self, spaced: bool = False) -> str | None:
        times = {name: t for name in self.measurements if is_peer(name) and (t := self.time(name, spaced))}
        return min(times, key=times.__getitem__, default=None)

    def speed_relative_to(self, other: str | None, contender: str, spaced: bool = False) -> float | None:
        theirs, ours = self.time(other, spaced), self.time(contender, spaced)
        return theirs / ours if theirs and ours else None

    def speedup(self, contender: str, spaced: bool = False) -> float | None:
        return self.speed_relative_to(self.best_peer(spaced), contender, spaced)

    def share_of_floor(self, contender: str) -> float | None:
        return self.speed_relative_to(FLOOR, contender)


@dataclass
class SuiteResult:
    name: str
    title: str
    headline: bool
    variant_of: str | None = None
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        """The floor, then ours, then the peers."""
        names = dict.fromkeys(name for case in self.cases for name in case.measurements)
        return sorted(names, key=lambda name: (name != FLOOR, is_peer(name)))


@dataclass
class Run:
    date: str
    device: str
    versions: dict[str, str]
    suites: list[SuiteResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        def compact(items: list[tuple[str, object]]) -> dict[str, object]:
            present = ((key, value) for key, value in items if value is not None and value != "")
            return {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in present}

        path.write_text(json.dumps(asdict(self, dict_factory=compact), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        run = json.loads(path.read_text())
        for suite in run["suites"]:
            for case in suite["cases"]:
                case["measurements"] = {name: Measurement(**m) for name, m in case["measurements"].items()}
            suite["cases"] = [CaseResult(**case) for case in suite["cases"]]
        return cls(**run | {"suites": [SuiteResult(**suite) for suite in run["suites"]]})

    def costs(self, suite: SuiteResult, contender: str, spaced: bool = False) -> list[float | None]:
        """Each case's time over that of our plain call, in the plain suite if this one is a variant."""
        plain = (other for other in self.suites if other.name == (suite.variant_of or suite.name))
        plain_times = {case.name: case.time(OURS, spaced) for other in plain for case in other.cases}
        pairs = ((case.time(contender, spaced), plain_times.get(case.name)) for case in suite.cases)
        return [time / plain_time if time and plain_time else None for time, plain_time in pairs]

    def fill_from(self, earlier: "Run") -> None:
        """Adds the floor and the peers that this run left out."""
        cases = {(suite.name, case.name): case for suite in self.suites for case in suite.cases}
        for suite in earlier.suites:
            for old in suite.cases:
                if case := cases.get((suite.name, old.name)):
                    theirs = {name: m for name, m in old.measurements.items() if not is_ours(name)}
                    case.measurements = theirs | case.measurements


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None
