"""Times a model's shape in an engine's server, with the plugin and with each stock setting."""

import argparse
import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmark.conditions import Conditions, is_installed, pause
from benchmark.results import OURS, RESULTS_FOLDER
from benchmark.serving import measure, report, workload
from benchmark.serving.results import ServingRun
from benchmark.serving.server import SERVERS, Server, side_by_side
from benchmark.serving.workload import BATCH_SIZES, LIMITS, PREFILLS, STEPS, STOCK_NAMES, Load
from benchmark.step.workload import ALL_SHAPES, TIMED_STEPS, UNTIMED_TOKENS

PROGRAM = "python -m benchmark.serving"
SPARE_TOKENS = 32  # For each request: a part-filled page, and what a scheduler holds back


def _model_folder(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder.resolve()


def _steps(options: argparse.Namespace, weights: str) -> list[Load]:
    return [load for load in STEPS[weights] if len(load.lengths) in options.batches]


@contextmanager
def _servers(options: argparse.Namespace, weights: str) -> Iterator[dict[str, Server]]:
    """One for each setting. Their caches hold the largest load and no more, so that all fit one GPU."""
    engine, shape, drafts, logs = options.engine, options.shape, options.drafts, options.logs
    config, steps = workload.model_config(shape, weights, options.layers), _steps(options, weights)
    model = _model_folder(logs / f"{engine}-{weights}", config)
    kind, growth = SERVERS[engine], UNTIMED_TOKENS + TIMED_STEPS + SPARE_TOKENS + 2 * drafts
    tokens = max(sum(length + growth for length in load.lengths) for load in steps + PREFILLS[weights])
    limits = kind.limits(**LIMITS, cache_tokens=tokens, token_bytes=workload.token_bytes(config))
    graphs = kind.graphs(sorted({len(load.lengths) for load in steps}), drafts)
    common = f"--load-format dummy --skip-tokenizer-init {limits} {graphs}"
    environment: dict[str, str] = {}
    if drafts:
        draft_model = _model_folder(logs / f"{engine}-draft", workload.draft_config(shape))
        speculation, environment = kind.speculation(drafts, draft_model)
        common += f" {speculation}"
    settings = {} if options.stock_only else {OURS: ""}
    settings |= workload.stock_settings(engine, shape, weights, options.stock)
    with side_by_side(
        kind(
            model,
            logs / f"{engine}-{weights}-{name}",
            f"{common} {flags}",
            plugin="switch" if name == OURS else None,
            environment=environment,
        )
        for name, flags in settings.items()
    ) as started:
        yield dict(zip(settings, started, strict=True))


def _measure(options: argparse.Namespace, weights: str) -> ServingRun:
    engine, shape, drafts = options.engine, options.shape, options.drafts
    steps, prefills = _steps(options, weights), [] if drafts or options.stock_only else PREFILLS[weights]
    with _servers(options, weights) as servers:
        for server in servers.values():
            measure.warm_up(server, shape, steps, prefills)
        first = next(iter(servers.values()))
        log = first.log.read_text()
        if log.count("decodeops leaves") > log.count("steps to the engine: speculative decoding"):
            raise RuntimeError(f"the plugin must run every layer, but see {first.log}")
        conditions = Conditions.current(PROGRAM)
        conditions.environment.update(first.environment)
        conditions.environment.pop("PYTHONPATH", None)
        commands = {name: server.command for name, server in servers.items()}
        run = ServingRun(engine, shape, weights, conditions, commands, drafts=drafts, layers=options.layers)
        if options.pause:
            pause()
        for load in steps:
            run.steps[load.name] = measure.in_turn(measure.step_times, servers, shape, load, options.rounds)
        for load in prefills:
            run.prefills[load.name] = measure.in_turn(
                measure.prefill_times, servers, shape, load, options.rounds
            )
    run.save(options.out)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    option = parser.add_argument
    option("engine", choices=SERVERS)
    option("--shape", choices=ALL_SHAPES, default="Llama-3.1-8B", help="default: %(default)s")
    option("--weights", nargs="+", choices=STEPS, default=list(STEPS), help="default: all")
    option("--stock", nargs="*", choices=STOCK_NAMES, default=["Marlin"], help="settings beside the default")
    option("--stock-only", action="store_true", help="time stock steps alone, for benchmark.step's table")
    option("--drafts", type=int, default=0, help="speculate, with so many drafts in each step")
    option("--layers", type=int, help="keep only so many of the shape's layers, for a quicker run")
    option("--batches", type=int, nargs="+", choices=BATCH_SIZES, default=BATCH_SIZES, help="default: all")
    option("--rounds", type=int, default=5, help="default: %(default)s")
    option("--pause", action="store_true", help="wait for Enter between loading and timing")
    option("--out", type=Path, default=RESULTS_FOLDER, help="results go to its folder 'serving'")
    option("--logs", type=Path, default=Path("build/serving"), help="the folder for the servers' logs")
    options = parser.parse_args()
    for name, least in [("rounds", 1), ("drafts", 0), ("layers", 1)]:
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}, got {value}")
    if idle := [weights for weights in options.weights if not _steps(options, weights)]:
        parser.error(f"none of these --batches is timed in {idle[0]}")
    if not (is_installed(options.engine) and torch.cuda.is_available()):
        parser.error(f"this needs {options.engine} and a CUDA GPU")
    runs = [_measure(options, weights) for weights in options.weights]
    print(report.page([run for run in runs if run.has_plugin]))


def _interrupt(*_: object) -> None:
    """Unwinds, which ends the servers. `timeout` sends a second signal, which must not cut that short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _interrupt)
    main()
