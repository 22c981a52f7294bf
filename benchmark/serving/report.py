"""The servers' times as Markdown. Decode steps and prefills never share a table or a figure."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmark.conditions import NOT_MEASURED
from benchmark.results import OURS, RESULTS_FOLDER, is_loss
from benchmark.serving.results import ServingRun, saved_runs
from benchmark.serving.server import SWITCH
from benchmark.serving.workload import STEPS
from benchmark.step.workload import MEAN_CONTEXT
from benchmark.tables import ratio, table

WEIGHT_NAMES = {"int4": "INT4", "fp8": "FP8", "bf16": "bf16"}
# These name a port or a folder. They are stored, but left out of the page.
_LOCAL_FLAGS = "--port", "--model-path", "--speculative-draft-model-path", "--profiler-config"


def _model(run: ServingRun) -> str:
    return ", ".join([run.shape, WEIGHT_NAMES[run.weights], *run.variations])


def _row(run: ServingRun, kind: str, load: str) -> dict[str, str]:
    stock = run.best_stock(load)
    by_round = [
        theirs / ours for theirs, ours in zip(run.rounds(load)[stock], run.rounds(load)[OURS], strict=True)
    ]
    return {
        "Engine": run.title,
        "Model": _model(run),
        kind: load,
        "Best stock": stock,
        "Its time, ms": f"{run.time(load, stock):.2f}",
        "Plugin, ms": f"{run.time(load, OURS):.2f}",
        "Speed-up": ratio(run.speedup(load)),
        "Range of rounds": f"{min(by_round):.2f} to {max(by_round):.2f}",
    }


def _flags(command: Sequence[str]) -> list[str]:
    """Each with its values, after the switch if that is on."""
    _, *flags = re.split(r" (?=--)", shlex.join(command))
    return [SWITCH] * (SWITCH in command) + [flag for flag in flags if flag.split()[0] not in _LOCAL_FLAGS]


def _code(words: Iterable[str]) -> str:
    return f"`{' '.join(words)}`"


def _setup(run: ServingRun) -> str:
    flags = {setting: _flags(command) for setting, command in run.commands.items()}
    common = [flag for flag in flags[OURS] if all(flag in each for each in flags.values())]
    own = {setting: [flag for flag in each if flag not in common] for setting, each in flags.items()}
    variables = [f"{name}={shlex.quote(value)}" for name, value in sorted(run.conditions.environment.items())]
    lines = [
        f"- **{run.title}, {_model(run)}.** {run.conditions.sentence()}",
        f"  - Every server: {_code(common)}",
        *(f"  - {setting} adds {_code(added)}" for setting, added in own.items() if added),
        f"  - Environment: {_code(variables)}",
    ]
    return "\n".join(lines)


def page(runs: Sequence[ServingRun]) -> str:
    steps = table([_row(run, "Decode step", load) for run in runs for load in run.steps])
    prefills = table([_row(run, "Prefill", load) for run in runs for load in run.prefills])
    return "\n\n".join(filter(None, (steps, prefills, "\n".join(map(_setup, runs)))))


def _plugin_runs(folder: Path) -> list[ServingRun]:
    return [run for run in saved_runs(folder) if run.has_plugin]


def section(folder: Path = RESULTS_FOLDER) -> str:
    return page(_plugin_runs(folder)) or NOT_MEASURED


def headline(folder: Path = RESULTS_FOLDER) -> str:
    if not (runs := _plugin_runs(folder)):
        return NOT_MEASURED

    def cell(run: ServingRun, load: str) -> str:
        return f"{ratio(run.speedup(load))} ({run.time(load, OURS):.1f} ms)" if load in run.steps else ""

    rows = [
        {"Decode step": f"{run.title}, {_model(run)}"}
        | {load.name: cell(run, load.name) for load in STEPS["int4"]}
        for run in runs
    ]
    devices = " and ".join(dict.fromkeys(run.conditions.device for run in runs))
    lead = (
        "What the plugins gain inside a server, over the fastest stock setting that was timed, "
        f"on one {devices}. The weights are random, and a request holds about "
        f"{round(MEAN_CONTEXT, -1)} tokens. The time in brackets is the plugin's."
    )
    prefills = [
        f"{ratio(run.speedup(load))} in {run.title} ({WEIGHT_NAMES[run.weights]}, {load})"
        for run in runs
        for load in run.prefills
    ]
    apart = f"Prefill is timed apart: {', '.join(prefills)}." if prefills else ""
    return "\n\n".join(filter(None, (lead, table(rows), apart)))


def losses(folder: Path = RESULTS_FOLDER) -> list[str]:
    return [
        f"The plugin in {run.title}, {_model(run)}, {kind} {load}: {ratio(run.speedup(load))} against stock."
        for run in _plugin_runs(folder)
        for kind, loads in (("a decode step of", run.steps), ("a prefill of", run.prefills))
        for load in loads
        if is_loss(run.speedup(load))
    ]
