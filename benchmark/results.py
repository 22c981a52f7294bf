"""The results of the ops' benchmark, and their files: one for each family, with a line for each case."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmark.case import Suite

RESULTS_FOLDER = Path(__file__).parent / "results"
OPS_FOLDER = RESULTS_FOLDER / "ops"
OURS = "decodeops"
NOISE = 0.03


def is_loss(speedup: float) -> bool:
    """One that would be printed as 1.00x is a tie."""
    return round(speedup, 2) < 1


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


@dataclass
class Measurement:
    status: str  # ok, wrong, refused, not built, missing, failed, crashed or skipped
    note: str = ""  # the fastest setting, or what went wrong
    microseconds: float | None = None  # with the small kernel that follows each call
    error: float | None = None
    scratch_bytes: int | None = None
    untimed: str = ""  # other settings that have no time, and why

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass
class CaseResult:
    name: str
    column: str = ""
    bytes_moved: int = 0
    flops: int = 0
    bound_microseconds: float | None = None
    run: str = ""  # when the run began that made all these measurements
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def time(self, contender: str | None = OURS) -> float | None:
        """The time of a result that passed its check."""
        measurement = self.measurements.get(contender or "")
        return measurement.microseconds if measurement and measurement.ok else None

    @property
    def best_peer(self) -> str | None:
        times = {name: time for name in self.measurements if name != OURS and (time := self.time(name))}
        return min(times, key=times.__getitem__, default=None)

    def over_ours(self, microseconds: float | None) -> float | None:
        ours = self.time()
        return microseconds / ours if microseconds and ours else None

    @property
    def speedup(self) -> float | None:
        return self.over_ours(self.time(self.best_peer))

    @property
    def share_of_bound(self) -> float | None:
        return self.over_ours(self.bound_microseconds)


@dataclass
class SuiteResult:
    name: str
    title: str
    headline: bool = False
    variant_of: str | None = None
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for case in self.cases for name in case.measurements))

    @property
    def speedups(self) -> list[float]:
        return [case.speedup for case in self.cases if case.speedup]


@dataclass
class Run:
    began: str  # UTC
    device: str
    command: str
    versions: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)


def _json(record: Any, **members: Any) -> str:
    def compact(items: list[tuple[str, Any]]) -> dict[str, Any]:
        present = ((key, x) for key, x in items if x or isinstance(x, float))
        return {
            key: float(f"{x:.{2 if key == 'error' else 5}g}") if isinstance(x, float) else x
            for key, x in present
        }

    return json.dumps(members | asdict(record, dict_factory=compact), separators=(",", ":"))


@dataclass
class FamilyResult:
    title: str
    suites: list[SuiteResult] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """As JSON Lines. A suite's line comes before those of its cases."""
        lines = [_json(run, kind="run") for run in self.runs]
        for suite in self.suites:
            lines.append(_json(replace(suite, cases=[]), kind="suite"))
            lines += (_json(case, kind="case") for case in suite.cases)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".tmp")  # an interrupted run must not lose the earlier results
        unfinished.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        unfinished.replace(path)

    @classmethod
    def load(cls, title: str, path: Path) -> "FamilyResult":
        """A family that has never run has no suites."""
        family = cls(title)
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        for number, line in enumerate(lines, start=1):
            try:
                family._add(**json.loads(line))
            except (IndexError, TypeError, ValueError) as error:
                raise SystemExit(f"{path}, line {number}, is not a benchmark's result: {error}") from error
        return family

    def _add(self, kind: str, **members: Any) -> None:
        if kind == "run":
            self.runs.append(Run(**members))
        elif kind == "suite":
            self.suites.append(SuiteResult(**members))
        else:
            measurements = {
                name: Measurement(**each) for name, each in members.pop("measurements", {}).items()
            }
            self.suites[-1].cases.append(CaseResult(**members, measurements=measurements))

    def _cases(self) -> dict[tuple[str, str], CaseResult]:
        return {(suite.name, case.name): case for suite in self.suites for case in suite.cases}

    def merged(self, newer: "FamilyResult", suites: Sequence[Suite]) -> "FamilyResult":
        """The newest result of each case that `suites` still has.

        A case is replaced whole, so that a speed-up never compares the times of two runs.
        """
        cases = self._cases() | newer._cases()
        merged = FamilyResult(self.title)
        for suite in suites:
            if kept := [cases[key] for case in suite.cases if (key := (suite.name, case.name)) in cases]:
                merged.suites.append(
                    SuiteResult(suite.name, suite.title, suite.headline, suite.variant_of, kept)
                )
        in_use = {case.run for case in merged._cases().values()}
        merged.runs = [
            run
            for began, run in {run.began: run for run in self.runs + newer.runs}.items()
            if began in in_use
        ]
        return merged

    def borrow_peers(self, stored: "FamilyResult") -> None:
        """Adds the peers that this run left out, for a look at a change. Such a mixture is never stored."""
        earlier = stored._cases()
        for key, case in self._cases().items():
            for name, measurement in earlier.get(key, case).measurements.items():
                if name != OURS:
                    case.measurements.setdefault(name, measurement)

    def cost(self, suite: SuiteResult, case: CaseResult) -> float | None:
        """A variant's time over that of the plain suite's case."""
        plain = self._cases().get((suite.variant_of or "", case.name))
        return plain.over_ours(case.time()) if plain else None


def path_of(family: str, folder: Path = OPS_FOLDER) -> Path:
    return folder / f"{family}.jsonl"
