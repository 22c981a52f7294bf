"""Times Llama-3.1-8B's shape in an engine's server, with the plugin and with each stock setting."""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmark.cases.attention import BATCHES
from benchmark.serving.server import SERVERS, Server, side_by_side
from benchmark.step.workload import GROUP_SIZE, PROMPT_LENGTH, REPEATS, SHAPES
from benchmark.tables import ratio, table

SHAPE = SHAPES["Llama-3.1-8B"]
LIMITS = {
    "requests": 128,
    "length": 4096,
    "chunk": 8192,
    "token_bytes": 128 * 1024,
}
TIMED_STEPS = 128
UNTIMED_TOKENS = 32  # Enough for every request to have joined the batch
OURS = "decodeops"
# Of the formats, only this one has no zero points, which dummy weights would fill with noise.
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
    "ignore": ["lm_head"],
}
MORE_STOCK_SETTINGS = {("vllm", "int4"): {"Marlin": "--linear-backend marlin"}}  # Hopper's default is Machete


class Load(NamedTuple):
    name: str
    lengths: Sequence[int]
    target: float  # The least speed-up over the best stock setting
    is_prefill: bool = False


LOADS = {
    "int4": [
        Load("batch 1", [PROMPT_LENGTH], 1.2),
        Load("batch 16", [PROMPT_LENGTH] * 16, 1.05),
        Load("batch 128", [PROMPT_LENGTH] * 128, 1 / 1.1),
        Load("prefill of 4 x 2048", [2048] * 4, 1 / 1.1, is_prefill=True),
    ],
    "bf16": [Load("trace64", BATCHES["trace64"], 1.0)],
}


def _milliseconds(server: Server, load: Load) -> float:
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
    if load.is_prefill:
        return statistics.median(once(new_prompts(), 1) for _ in range(REPEATS))
    short, long = (
        statistics.median(once(prompts, count) for _ in range(REPEATS))
        for count in (UNTIMED_TOKENS, UNTIMED_TOKENS + TIMED_STEPS)
    )
    return (long - short) / TIMED_STEPS


def _time_in_turn(servers: dict[str, Server], loads: Sequence[Load]) -> dict[str, dict[str, float]]:
    times: dict[str, dict[str, float]] = {name: {} for name in servers}
    for load in loads:
        for name, server in servers.items():
            times[name][load.name] = _milliseconds(server, load)
            print(f"{load.name}, {name}: {times[name][load.name]:.3f} ms", file=sys.stderr)
    return times


def _measure(engine: str, weights: str, out: Path) -> dict[str, dict[str, float]]:
    """The time of each load, by setting. The servers start side by side."""
    model = out.resolve() / f"{engine}-{weights}"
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
        kind(model, out / f"{engine}-{weights}-{name}", f"{common} {flags}", plugin=name == OURS)
        for name, flags in settings.items()
    ) as started:
        servers = dict(zip(settings, started, strict=True))
        if "decodeops leaves" in servers[OURS].log.read_text():
            raise RuntimeError(f"the plugin must run every layer, but see {servers[OURS].log}")
        return _time_in_turn(servers, LOADS[weights])


def _row(weights: str, load: Load, times: dict[str, dict[str, float]]) -> dict[str, str]:
    ours = times[OURS][load.name]
    stock, setting = min((each[load.name], name) for name, each in times.items() if name != OURS)
    return {
        "Load": f"{weights}, {load.name}",
        "Plugin, ms": f"{ours:.3f}",
        "Best stock, ms": f"{stock:.3f} ({setting})",
        "Speed-up": ratio(stock / ours),
        "Target": ratio(load.target),
        "Met": "yes" if stock / ours >= load.target else "no",
    }


def main() -> int:
    """Exits with 1 if a target is missed."""
    parser = argparse.ArgumentParser(prog="python -m benchmark.serving", description=__doc__)
    parser.add_argument("engine", choices=SERVERS)
    parser.add_argument("--weights", nargs="+", choices=LOADS, default=list(LOADS), help="default: both")
    parser.add_argument("--out", type=Path, default=Path("build/serving"), help="for the servers' logs")
    options = parser.parse_args()
    installed = next(iter(metadata.distributions(name=options.engine)), None)
    if installed is None or not torch.cuda.is_available():
        print(f"Skipped: this needs {options.engine} and a CUDA GPU.")
        return 0

    rows = []
    for weights in options.weights:
        times = _measure(options.engine, weights, options.out)
        rows += [_row(weights, load, times) for load in LOADS[weights]]
    print(f"{table(rows)}\n\n{options.engine} {installed.version}, on one {torch.cuda.get_device_name()}.")
    return int(any(row["Met"] == "no" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
