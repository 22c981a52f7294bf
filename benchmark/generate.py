"""Times a decode step of transformers' `generate`, with our layers and attention and without."""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmark.conditions import NOT_MEASURED, Conditions, pause
from benchmark.results import RESULTS_FOLDER
from benchmark.step import workload
from benchmark.tables import ratio, table
from decodeops.linear import quantize_linears

FILE_NAME = "generate.json"
SHAPE = "Llama-3.1-8B"
UNTIMED_STEPS = 4
MODES: dict[str, dict[str, Any]] = {"compiled": {"cache_implementation": "static"}, "eager": {}}


def _torchao(model: nn.Module) -> None:
    """What `TorchAoConfig` does at load. Of its INT4 layouts, this one needs no other library."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    quantize_(model, Int4WeightOnlyConfig(workload.GROUP_SIZE, int4_packing_format="tile_packed_to_4d"))


class Route(NamedTuple):
    quantize: Callable[[nn.Module], Any] | None
    attention: str


OURS = "decodeops INT4, decodeops attention"
ROUTES = {
    "bf16, SDPA": Route(None, "sdpa"),
    "bf16, decodeops attention": Route(None, "decodeops"),
    "torchao INT4, SDPA": Route(_torchao, "sdpa"),
    OURS: Route(quantize_linears, "decodeops"),
}


@cache
def _model(route: str) -> Any:
    """Random, and with a bf16 head."""
    from transformers import AutoConfig, AutoModelForCausalLM

    import decodeops.integrations.transformers  # noqa: F401

    quantize, attention = ROUTES[route]
    config = AutoConfig.for_model(**workload.SHAPES[SHAPE], eos_token_id=None, pad_token_id=0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    if quantize:
        quantize(model.model)
    torch.cuda.empty_cache()
    return model.eval()


def step_milliseconds(route: str, mode: str) -> float:
    """By the host's clock, so all of `generate`'s own work is included. The prefill is not."""
    first = workload.FIRST_CONTEXT
    last, times = first + workload.TIMED_STEPS, []

    def note_time(tokens: Tensor, scores: Tensor) -> Tensor:
        if tokens.shape[1] in (first, last):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        return scores

    prompt = torch.tensor(workload.random_prompts(SHAPE, [first - UNTIMED_STEPS]), device="cuda")
    options = {"attention_mask": torch.ones_like(prompt), "max_length": last + 1, **MODES[mode]}
    _model(route).generate(prompt, logits_processor=[note_time], **options)
    return 1000 * (times[1] - times[0]) / workload.TIMED_STEPS


def _warm_up(route: str) -> None:
    for mode in ("compiled", "compiled", "eager"):
        step_milliseconds(route, mode)


def section(folder: Path = RESULTS_FOLDER) -> str:
    """The stored run as Markdown."""
    if not (folder / FILE_NAME).exists():
        return NOT_MEASURED
    run = json.loads((folder / FILE_NAME).read_text())
    ours = run["routes"][OURS]
    rows = [
        {
            f"{SHAPE}, batch 1": route,
            "Compiled, ms a step": f"{times['compiled']:.2f}",
            "Over the last row": ratio(times["compiled"] / ours["compiled"]),
            "Eager, ms a step": f"{times['eager']:.1f}",
        }
        for route, times in run["routes"].items()
    ]
    return f"{table(rows)}\n\n{Conditions(**run['conditions']).sentence()}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.generate", description=__doc__)
    parser.add_argument("--pause", action="store_true", help="wait for Enter between compiling and timing")
    parser.add_argument("--out", type=Path, default=RESULTS_FOLDER, help="default: benchmark/results")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    conditions = Conditions.current(parser.prog, "transformers", "torchao")
    options.out.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:  # The routes compile side by side, and are timed in turn
        spawn = multiprocessing.get_context("spawn")
        workers = {route: stack.enter_context(ProcessPoolExecutor(1, spawn)) for route in ROUTES}
        for route, job in {route: each.submit(_warm_up, route) for route, each in workers.items()}.items():
            if route != OURS and (error := job.exception()):
                print(f"{route} is left out: {error!r}", file=sys.stderr)
                del workers[route]
            else:
                job.result()
        if options.pause:
            pause()
        times: dict[str, dict[str, list[float]]] = {route: {mode: [] for mode in MODES} for route in workers}
        for mode in [*MODES] * workload.REPEATS:
            for route, worker in workers.items():
                times[route][mode].append(worker.submit(step_milliseconds, route, mode).result())
    routes = {
        route: {mode: round(statistics.median(each), 3) for mode, each in modes.items()}
        for route, modes in times.items()
    }
    run = {"conditions": conditions._asdict(), "routes": routes}
    (options.out / FILE_NAME).write_text(json.dumps(run, indent=1) + "\n")
    print(section(options.out))


if __name__ == "__main__":
    main()
