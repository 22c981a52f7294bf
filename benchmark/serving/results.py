"""The servers' times, and their JSON form."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmark.conditions import Conditions
from benchmark.results import OURS

SUBFOLDER = "serving"
ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
Times = dict[str, dict[str, list[float]]]  # Milliseconds by load and setting, for each round


@dataclass
class ServingRun:
    """One engine on one model. The environment in its conditions is that of the servers."""

    engine: str
    shape: str
    weights: str
    conditions: Conditions
    commands: dict[str, list[str]]  # What started each setting's server
    steps: Times = field(default_factory=dict)
    prefills: Times = field(default_factory=dict)
    drafts: int = 0  # That each step verifies
    layers: int | None = None  # If not all of the shape's

    @property
    def variations(self) -> list[str]:
        return [
            f"{count} {name}" for name, count in [("layers", self.layers), ("drafts", self.drafts)] if count
        ]

    @property
    def has_plugin(self) -> bool:
        return OURS in self.commands

    @property
    def title(self) -> str:
        return f"{ENGINE_NAMES[self.engine]} {self.conditions.versions[self.engine]}"

    def save(self, folder: Path) -> None:
        words = [self.engine, self.shape, self.weights, *self.variations] + ["stock"] * (not self.has_plugin)
        name = "-".join(words).replace(" ", "-")
        path = folder / SUBFOLDER / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self) | {"conditions": self.conditions._asdict()}, indent=1) + "\n")

    def rounds(self, load: str) -> dict[str, list[float]]:
        return (self.steps | self.prefills)[load]

    def time(self, load: str, setting: str) -> float:
        return statistics.median(self.rounds(load)[setting])

    def best_stock(self, load: str) -> str:
        return min(
            (name for name in self.rounds(load) if name != OURS), key=lambda name: self.time(load, name)
        )

    def speedup(self, load: str) -> float:
        return self.time(load, self.best_stock(load)) / self.time(load, OURS)


def saved_runs(folder: Path) -> list[ServingRun]:
    runs = [
        json.loads(path.read_text()) for path in sorted((folder / SUBFOLDER).glob("*.json"), reverse=True)
    ]
    return [ServingRun(**run | {"conditions": Conditions(**run["conditions"])}) for run in runs]
