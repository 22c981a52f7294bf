"""The servers' times, their JSON form, and their table."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmark.results import OURS, RESULTS_FOLDER
from benchmark.serving.workload import LOADS, Load
from benchmark.tables import ratio, table

SERVING_FOLDER = RESULTS_FOLDER / "serving"


@dataclass
class ServingRun:
    """One engine on one kind of weights."""

    engine: str
    version: str
    weights: str
    date: str
    device: str
    milliseconds: dict[str, dict[str, list[float]]]  # By load and setting, for each round

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.engine}-{self.weights}.json").write_text(json.dumps(asdict(self), indent=1) + "\n")

    def time(self, load: Load, setting: str) -> float:
        return statistics.median(self.milliseconds[load.name][setting])

    def best_stock(self, load: Load) -> str:
        return min(self.milliseconds[load.name].keys() - {OURS}, key=lambda name: self.time(load, name))

    def speedup(self, load: Load) -> float:
        return self.time(load, self.best_stock(load)) / self.time(load, OURS)

    def meets_targets(self) -> bool:
        return all(self.speedup(load) >= load.target for load in LOADS[self.weights])


def saved_runs(folder: Path = SERVING_FOLDER) -> list[ServingRun]:
    return [
        ServingRun(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"), reverse=True)
    ]


def serving_table(runs: Iterable[ServingRun]) -> str:
    return table([_row(run, load) for run in runs for load in LOADS[run.weights]])


def _row(run: ServingRun, load: Load) -> dict[str, str]:
    stock = run.best_stock(load)
    return {
        "Engine": f"{run.engine} {run.version}",
        "Load": f"{run.weights}, {load.name}",
        "Best stock": stock,
        "Its time, ms": f"{run.time(load, stock):.2f}",
        "Plugin, ms": f"{run.time(load, OURS):.2f}",
        "Speed-up": ratio(run.speedup(load)),
        "Target": ratio(load.target),
    }
