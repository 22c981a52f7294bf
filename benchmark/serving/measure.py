"""Times decode steps and prefills by a client's clock, in servers that are up side by side."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping

from benchmark.serving.server import Server
from benchmark.serving.workload import Load
from benchmark.step.workload import TIMED_STEPS, UNTIMED_TOKENS, random_prompts

Timer = Callable[[Server, str, Load], Iterator[float]]


def _milliseconds(server: Server, prompts: list[list[int]], count: int) -> float:
    started = time.perf_counter()
    answers = server.generate(prompts, count)
    elapsed = time.perf_counter() - started
    if (counts := {len(answer.tokens) for answer in answers}) != {count}:
        raise RuntimeError(f"every row must get {count} tokens, got {counts}")
    return 1000 * elapsed


def warm_up(server: Server, shape: str, steps: list[Load], prefills: list[Load]) -> None:
    """Runs whatever compiles on first use. The steps come last, so that their prompts stay cached."""
    for load in prefills:
        _milliseconds(server, random_prompts(shape, load.lengths, seed=1), 1)
    for load in steps:
        _milliseconds(server, random_prompts(shape, load.lengths), UNTIMED_TOKENS)


def step_times(server: Server, shape: str, load: Load) -> Iterator[float]:
    """A long generation less a short one, both from cached prompts, so that no prefill counts."""
    prompts = random_prompts(shape, load.lengths)
    _milliseconds(server, prompts, 1)
    while True:
        long, short = (_milliseconds(server, prompts, UNTIMED_TOKENS + more) for more in (TIMED_STEPS, 0))
        yield (long - short) / TIMED_STEPS


def prefill_times(server: Server, shape: str, load: Load) -> Iterator[float]:
    """Each round has prompts that the server has not seen."""
    for seed in itertools.count(2):
        yield _milliseconds(server, random_prompts(shape, load.lengths, seed), 1)


def in_turn(
    timer: Timer, servers: Mapping[str, Server], shape: str, load: Load, rounds: int
) -> dict[str, list[float]]:
    """Each round visits every server, so that a busy spell of the host falls on all alike."""
    timers = {name: timer(server, shape, load) for name, server in servers.items()}
    times: dict[str, list[float]] = {name: [] for name in servers}
    for _, name in itertools.product(range(rounds), servers):
        times[name].append(round(next(timers[name]), 3))
    print(f"{load.name}, in ms: {times}", file=sys.stderr)
    return times
