"""The one way in which a call is timed, and its check.

Calls are captured in a graph and rotate through copies of their inputs, so that none finds them in L2. Each
is followed by an ordinary small kernel, as in a model, where no call overlaps with an equal one. All of this
must run on a stream other than the default one, which cannot be captured.
"""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark import bound
from benchmark.case import Case
from benchmark.contenders import Call
from benchmark.results import Measurement

ROTATION_BYTES = 256 * 2**20  # several times any L2 cache
REPLAYS = 5
REPLAY_MICROSECONDS = 1000  # long enough to hide the cost of launching the graph
LAUNCH_MICROSECONDS = 4  # roughly, for a call and its small kernel
EAGER_CALLS = 100  # few enough that the launch queue never fills

Arguments = Sequence[Tensor | None]


class Part(NamedTuple):
    """One of the calls that make up a case."""

    case: Case
    call: Call
    expected: Tensor | None


def capture(launch: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Like torch.cuda.graph, without emptying the allocator's cache, which would dominate the run."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin(pool)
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


@functools.cache
def _small_kernel_and_pool() -> tuple[Callable[[], Tensor], torch.cuda.CUDAGraph]:
    """The graph keeps alive a pool of memory for all the others, which saves each its own cudaMalloc."""
    small_kernel = functools.partial(torch.zeros(1, device="cuda").add_, 1)
    small_kernel()
    return small_kernel, capture(small_kernel)[0]


def _bytes_read(call: Call) -> int:
    return call.bytes_read or sum(x.nbytes for x in call.arguments if x is not None)


def _copy(tensor: Tensor | None) -> Tensor | None:
    """Unlike a clone, it keeps the gaps that some peers need between rows."""
    return None if tensor is None else tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _copies(sets: Sequence[Arguments]) -> list[Arguments]:
    """A tensor that is in several sets is copied once."""
    copy = functools.cache(_copy)
    return [list(map(copy, arguments)) for arguments in sets]


def _input_sets(call: Call, count: int) -> list[Arguments]:
    originals = [call.arguments, *call.alternatives]
    copies = (_copies(originals) for _ in range(math.ceil(count / len(originals)) - 1))
    return list(itertools.chain(originals, *copies))[:count]


@contextmanager
def _standing_in(calls: Sequence[Call]) -> Iterator[None]:
    pairs = [pair for call in calls for pair in call.stand_ins]
    real_values = [tensor.clone() for tensor, _ in pairs]
    for tensor, stand_in in pairs:
        tensor.copy_(stand_in)
    try:
        yield
    finally:
        for (tensor, _), real in zip(pairs, real_values, strict=True):
            tensor.copy_(real)


def _scratch_bytes(call: Call) -> int:
    """The most memory that one call allocates besides its output."""
    torch.cuda.reset_peak_memory_stats()
    output = call.run(*call.arguments)
    allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
    del output
    return allocated["peak"] - allocated["current"]


def _time_in_graph(
    calls: Sequence[Call], from_l2: bool, least_microseconds: float
) -> tuple[float, list[Any]]:
    """The microseconds of the calls in turn, and what a replay gave for their own arguments.

    Each must have run once, since kernels cannot be loaded during a capture.
    """
    sets = 1 if from_l2 else math.ceil(ROTATION_BYTES / sum(map(_bytes_read, calls)))
    rotation = list(zip(*(_input_sets(call, sets) for call in calls), strict=True))
    rough_microseconds = least_microseconds + LAUNCH_MICROSECONDS * len(calls)
    turns = rotation * math.ceil(REPLAY_MICROSECONDS / rough_microseconds / sets)
    small_kernel, pool_owner = _small_kernel_and_pool()

    def launch() -> list[Any]:
        results: list[Any] = []
        for turn in turns:
            for call, arguments in zip(calls, turn, strict=True):
                result = call.run(*arguments)
                small_kernel()
                if len(results) < len(calls):
                    results.append(result)
        return results

    try:
        with _standing_in(calls):
            graph, results = capture(launch, pool_owner.pool())
    except Exception:
        _small_kernel_and_pool.cache_clear()  # a capture that broke off may still hold the pool
        raise
    return replay_microseconds(graph) / len(turns), results


def _time_on_host(call: Call, until_finished: bool) -> float:
    def seconds_per_call() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            call.run(*call.arguments)
        if until_finished:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / EAGER_CALLS

    return 1e6 * statistics.median(seconds_per_call() for _ in range(REPLAYS))


def microseconds(
    run: Callable[..., Any],
    arguments: Arguments,
    *,
    from_l2: bool = False,
    bytes_read: int | None = None,
    rough_microseconds: float = 0,
) -> float:
    """The time of `run(*arguments)` and the small kernel after it. Nothing is checked.

    A guess at that time keeps the graph short, where the bytes do not explain it.
    """
    call = Call(run, arguments, bytes_read=bytes_read)
    run(*arguments)
    least = max(rough_microseconds, bound.microseconds(_bytes_read(call)))
    return _time_in_graph([call], from_l2, least)[0]


def _checked(parts: Sequence[Part], results: Sequence[Any]) -> Measurement:
    errors = []
    for (case, call, expected), result in zip(parts, results, strict=True):
        if expected is not None:
            errors.append(case.error(result, expected))
            if not errors[-1] <= call.tolerance:  # NaN too
                return Measurement("wrong", f"relative error {errors[-1]:.3g}, above {call.tolerance}")
    return Measurement("ok", parts[0].call.setting, error=max(errors, default=None))


def measure_in_turn(case: Case, parts: Sequence[Part]) -> Measurement:
    """Only a right result gets a time."""
    calls = [part.call for part in parts]
    if case.host_time or case.copy_engine:
        (call,) = calls
        measurement = _checked(parts, [call.run(*call.arguments)])
        elapsed = _time_on_host(call, until_finished=case.copy_engine)
    else:
        if case.in_place:
            first_results = [call.run(*map(_copy, call.arguments)) for call in calls]
            calls = [dataclasses.replace(call, arguments=list(map(_copy, call.arguments))) for call in calls]
        scratch = max(map(_scratch_bytes, calls))
        least = bound.microseconds(case.bytes_moved, case.flops, case.is_eight_bit)
        elapsed, results = _time_in_graph(calls, case.from_l2, least)
        measurement = _checked(parts, first_results if case.in_place else results)
        measurement.scratch_bytes = scratch or None
    if measurement.ok:
        measurement.microseconds = elapsed
    return measurement


def measure(case: Case, call: Call, expected: Tensor | None) -> Measurement:
    return measure_in_turn(case, [Part(case, call, expected)])
