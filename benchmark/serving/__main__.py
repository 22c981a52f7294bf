"""Times Llama-3.1-8B's shape in an engine's server, with the plugin and with each stock setting."""

import argparse
import datetime
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmark.results import OURS
from benchmark.serving.results import SERVING_FOLDER, ServingRun, serving_table
from benchmark.serving.server import SERVERS, Server, side_by_side
from benchmark.serving.workload import (
    INT4,
    LIMITS,
    LOADS,
    MORE_STOCK_SETTINGS,
    ROUNDS,
    SHAPE,
    TIMED_STEPS,
    UNTIMED_TOKENS,
    Load,
)


def _milliseconds(server: Server, load: Load) -> Iterator[float]:
    """A step is a long generation less a short one, from cached prompts. A prefill always gets new ones."""
    draw = random.Random(load.name)

    def new_prompts() -> list[list[int]]:
        return [draw.choices(range(SHAPE["vocab_size"]), k=length) for length in load.lengths]

    def once(prompts: list[list[int]], count: int) -> float:
        started = time.perf_counter()
        answers = server.generate(prompts, count)
        elapsed = time.perf_counter() - started
        if (counts := {len(answer.tokens) for answer in answers}) != {count}:
            raise RuntimeError(f"every row must get {count} tokens, got {counts}")
        return 1000 * elapsed

    prompts = new_prompts()
    once(prompts, UNTIMED_TOKENS)
    while True:
        if load.is_prefill:
            yield once(new_prompts(), 1)
        else:
            yield (once(prompts, UNTIMED_TOKENS + TIMED_STEPS) - once(prompts, UNTIMED_TOKENS)) / TIMED_STEPS


def _time_in_turn(servers: dict[str, Server], loads: Sequence[Load]) -> dict[str, dict[str, list[float]]]:
    """Each round visits every server, so that a busy spell of the host falls on all alike."""
    times: dict[str, dict[str, list[float]]] = {load.name: {name: [] for name in servers} for load in loads}
    for load in loads:
        timers = {name: _milliseconds(server, load) for name, server in servers.items()}
        for _ in range(ROUNDS):
            for name, timer in timers.items():
                times[load.name][name].append(round(next(timer), 3))
        print(f"{load.name}, in ms: {times[load.name]}", file=sys.stderr)
    return times


def _measure(engine: str, weights: str, logs: Path) -> dict[str, dict[str, list[float]]]:
    model = logs.resolve() / f"{engine}-{weights}"
    model.mkdir(parents=True, exist_ok=True)
    config: dict[str, Any] = SHAPE | {"dtype": "bfloat16", "max_position_embeddings": LIMITS["length"]}
    config |= {"quantization_config": INT4} if weights == "int4" else {}
    (model / "config.json").write_text(json.dumps(config))
    kind, steps = SERVERS[engine], [load for load in LOADS[weights] if not load.is_prefill]
    longest = max(sum(load.lengths) + len(load.lengths) * (UNTIMED_TOKENS + TIMED_STEPS) for load in steps)
    limits = kind.limits(**LIMITS, cache_tokens=longest + LIMITS["chunk"])
    graphs = kind.graphs([len(load.lengths) for load in steps])
    common = f"--load-format dummy --skip-tokenizer-init {limits} {graphs}"
    settings = {OURS: "", "default": ""} | MORE_STOCK_SETTINGS.get((engine, weights), {})
    with side_by_side(
        kind(model, logs / f"{engine}-{weights}-{name}", f"{common} {flags}", plugin=name == OURS)
        for name, flags in settings.items()
    ) as started:
        servers = dict(zip(settings, started, strict=True))
        if "decodeops leaves" in servers[OURS].log.read_text():
            raise RuntimeError(f"the plugin must run every layer, but see {servers[OURS].log}")
        return _time_in_turn(servers, LOADS[weights])


def main() -> int:
    """Exits with 1 if a target is missed."""
    parser = argparse.ArgumentParser(prog="python -m benchmark.serving", description=__doc__)
    parser.add_argument("engine", choices=SERVERS)
    parser.add_argument("--weights", nargs="+", choices=LOADS, default=list(LOADS), help="default: both")
    parser.add_argument("--out", type=Path, default=SERVING_FOLDER, help="the folder for the results")
    parser.add_argument("--logs", type=Path, default=Path("build/serving"), help="and for the servers' logs")
    options = parser.parse_args()
    installed = next(iter(metadata.distributions(name=options.engine)), None)
    if installed is None or not torch.cuda.is_available():
        print(f"Skipped: this needs {options.engine} and a CUDA GPU.")
        return 0

    runs = []
    for weights in options.weights:
        times = _measure(options.engine, weights, options.logs)
        today, device = datetime.date.today().isoformat(), torch.cuda.get_device_name()
        runs.append(ServingRun(options.engine, installed.version, weights, today, device, times))
        runs[-1].save(options.out)
    print(serving_table(runs))
    return int(not all(run.meets_targets() for run in runs))


if __name__ == "__main__":
    sys.exit(main())
