"""The records that the jobs send, and their JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FILE_NAME = "step.json"


@dataclass
class Started:
    """A job's first record."""

    library: str
    version: str
    device: str
    setup: dict[str, Any]  # read back from the loaded model


@dataclass
class Step:
    shape: str
    batch: int
    engine: str
    milliseconds: float
    with_draft: bool = False


@dataclass
class Share:
    part: str
    milliseconds: float
    bytes_read: int = 0


@dataclass
class Breakdown:
    """The shares add up to our step."""

    shape: str
    batch: int
    floor_milliseconds: float
    shares: list[Share]


@dataclass
class Speculated:
    prompt: str
    batch_invariant: bool
    tokens: int
    plain_tokens_per_second: float
    tokens_per_second: float
    accepted: int
    drafted: int
    same_tokens: bool


Record = Started | Step | Breakdown | Speculated


@dataclass
class Run:
    date: str
    jobs: dict[str, Started] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    breakdowns: list[Breakdown] = field(default_factory=list)
    speculation: list[Speculated] = field(default_factory=list)

    def add(self, job: str, record: Record) -> None:
        match record:
            case Started():
                self.jobs[job] = record
            case Step():
                self.steps.append(record)
            case Breakdown():
                self.breakdowns.append(record)
            case Speculated():
                self.speculation.append(record)

    def save(self, path: Path) -> None:
        def rounded(items: list[tuple[str, object]]) -> dict[str, object]:
            return {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in items}

        path.write_text(json.dumps(asdict(self, dict_factory=rounded), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        run = json.loads(path.read_text())
        for breakdown in run["breakdowns"]:
            breakdown["shares"] = [Share(**share) for share in breakdown["shares"]]
        return cls(
            run["date"],
            {job: Started(**started) for job, started in run["jobs"].items()},
            run["failures"],
            [Step(**step) for step in run["steps"]],
            [Breakdown(**breakdown) for breakdown in run["breakdowns"]],
            [Speculated(**speculated) for speculated in run["speculation"]],
        )
