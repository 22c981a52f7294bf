"""Checks one call, then times it."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from benchmark.case import Case
from benchmark.contenders import Call
from benchmark.results import Measurement

ROTATION_BYTES = 256 * 2**20  # several times any L2 cache
REPLAYS = 5
REPLAY_MICROSECONDS = 1000  # long enough to hide the cost of launching the graph
EAGER_CALLS = 100  # few enough that the launch queue never fills


def _calls_per_graph(case: Case, input_sets: int) -> int:
    rough_microseconds = 4 + max(case.bytes_moved / 4e6, case.flops / 6e8)
    return input_sets * math.ceil(REPLAY_MICROSECONDS / rough_microseconds / input_sets)


def _copied_arguments(call: Call) -> list[Tensor | None]:
    return [None if x is None else x.clone() for x in call.arguments]


def _input_sets(case: Case, call: Call) -> list[list[Tensor | None]]:
    set_bytes = call.bytes_read or sum(x.nbytes for x in call.arguments if x is not None)
    count = 1 if case.from_l2 else math.ceil(ROTATION_BYTES / set_bytes)
    return [list(call.arguments), *(_copied_arguments(call) for _ in range(count - 1))]


@contextmanager
def _standing_in(call: Call) -> Iterator[None]:
    real_values = [tensor.clone() for tensor, _ in call.stand_ins]
    for tensor, stand_in in call.stand_ins:
        tensor.copy_(stand_in)
    try:
        yield
    finally:
        for (tensor, _), real in zip(call.stand_ins, real_values, strict=True):
            tensor.copy_(real)


def capture(launch: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Like torch.cuda.graph, without emptying the allocator's cache, which would dominate the run."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        return graph, launch()
    finally:
        graph.capture_end()


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def _scratch_bytes(call: Call) -> int:
    """The most memory that one call allocates besides its output."""
    torch.cuda.reset_peak_memory_stats()
    output = call.run(*call.arguments)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del output
    return scratch


def _checked(case: Case, call: Call, result: Any, expected: Tensor | None) -> Measurement:
    if expected is None:
        return Measurement("ok", call.setting)
    error = case.error(result, expected)
    if error <= call.tolerance:
        return Measurement("ok", call.setting, error=error)
    return Measurement("wrong", f"relative error {error:.3g}, above {call.tolerance}")


def _time_on_device(case: Case, call: Call, expected: Tensor | None) -> Measurement:
    if case.in_place:
        first_result = call.run(*_copied_arguments(call))
        call = dataclasses.replace(call, arguments=_copied_arguments(call))
    input_sets = _input_sets(case, call)
    calls = _calls_per_graph(case, len(input_sets))
    counter = torch.zeros(1, device=next(x.device for x in call.arguments if x is not None))

    def launch(spaced: bool) -> Any:
        for arguments in itertools.islice(itertools.cycle(input_sets), calls):
            result = call.run(*arguments)
            if spaced:
                counter.add_(1)
        return result

    scratch = _scratch_bytes(call)  # this also loads the kernels, which must not happen during capture
    counter.add_(1)
    with _standing_in(call):
        back_to_back, result = capture(lambda: launch(spaced=False))
        spaced = capture(lambda: launch(spaced=True))[0] if case.spaced else None

    back_to_back.replay()
    measurement = _checked(case, call, first_result if case.in_place else result, expected)
    measurement.microseconds = replay_microseconds(back_to_back) / calls
    if spaced is not None:
        measurement.spaced_microseconds = replay_microseconds(spaced) / calls
    measurement.scratch_bytes = scratch
    return measurement


def _time_on_host(case: Case, call: Call, expected: Tensor | None) -> Measurement:
    def seconds_per_call() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            call.run(*call.arguments)
        if case.copy_engine:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / EAGER_CALLS

    measurement = _checked(case, call, call.run(*call.arguments), expected)
    measurement.microseconds = 1e6 * statistics.median(seconds_per_call() for _ in range(REPLAYS))
    return measurement


def measure(case: Case, call: Call, expected: Tensor | None) -> Measurement:
    """Must run on a stream other than the default one, which cannot be captured."""
    return (_time_on_host if case.host_time or case.copy_engine else _time_on_device)(case, call, expected)
