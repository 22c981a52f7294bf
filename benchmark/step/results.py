"""The times of the library's own decoder, and their JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmark.conditions import Conditions

FILE_NAME = "step.json"


@dataclass
class Share:
    part: str
    milliseconds: float
    bound_milliseconds: float = 0  # To read the part's weights or cache


@dataclass
class Step:
    shape: str
    batch: int
    milliseconds: float
    with_draft_milliseconds: float
    shares: list[Share]
    weights: str = "int4"
    # The rest is for batches that the persistent kernel takes. "Separate" is without it.
    separate_milliseconds: float | None = None
    unmatched_cost: float | None = None  # The share that speculation adds to a step when it finds no draft
    long_milliseconds: float | None = None  # A pass at LONG_CONTEXT
    long_separate_milliseconds: float | None = None

    @property
    def bound_milliseconds(self) -> float:
        return sum(share.bound_milliseconds for share in self.shares)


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

    @property
    def speedup(self) -> float:
        return self.tokens_per_second / self.plain_tokens_per_second


@dataclass
class StepRun:
    conditions: Conditions
    speculating_model: str
    steps: list[Step] = field(default_factory=list)
    speculation: list[Speculated] = field(default_factory=list)

    def save(self, path: Path) -> None:
        def rounded(items: list[tuple[str, object]]) -> dict[str, object]:
            return {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in items}

        run = asdict(self, dict_factory=rounded) | {"conditions": self.conditions._asdict()}
        path.write_text(json.dumps(run, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "StepRun":
        run = json.loads(path.read_text())
        return cls(
            Conditions(**run["conditions"]),
            run["speculating_model"],
            [
                Step(**step | {"shares": [Share(**share) for share in step["shares"]]})
                for step in run["steps"]
            ],
            [Speculated(**speculated) for speculated in run["speculation"]],
        )
