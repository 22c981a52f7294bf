"""A process for each library: their dependencies conflict, and a crash must not end the run.

Workers are forked, which saves importing torch again, so the parent must never initialise CUDA.
"""

import functools
import importlib.util
import multiprocessing
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from benchmark import timing
from benchmark.case import Case
from benchmark.contenders import CONTENDERS, RefusedError
from benchmark.results import FLOOR, Measurement

DEVICE = "cuda"
MAX_STARTS = 3
MAX_CACHED_BYTES = 8 * 2**30  # of GPU memory, kept by a worker while the others have their turn


class Ready(NamedTuple):
    version: str
    device: str


def _make_inputs(case: Case) -> Any:
    """Every worker draws the same inputs, which is quicker than sending them."""
    return case.make_inputs(torch.Generator(DEVICE).manual_seed(0))


@functools.lru_cache(maxsize=1)
def _inputs_and_reference(case: Case) -> tuple[Any, torch.Tensor]:
    inputs = _make_inputs(case)
    return inputs, case.reference(inputs)


def _describe(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].splitlines()[0][:300]


def _fastest(measurements: list[Measurement]) -> Measurement:
    """The best time of either kind among the settings that passed their check."""
    passed = [m for m in measurements if m.ok] or measurements
    best = min(passed, key=lambda m: m.microseconds or 0)
    best.spaced_microseconds = min(passed, key=lambda m: m.spaced_microseconds or 0).spaced_microseconds
    return best


def _adapters(library: str, case: Case) -> ModuleType:
    """The library's module for the case's family, or else its general one."""
    general = f"benchmark.contenders.{library}"
    special = f"{general}_{type(case).__module__.rpartition('.')[2]}"
    return importlib.import_module(special if importlib.util.find_spec(special) else general)


def _measure(contender: str, case: Case) -> Measurement:
    try:
        inputs, expected = (None, None) if contender == FLOOR else _inputs_and_reference(case)
        library, adapter = CONTENDERS[contender]
        calls = getattr(_adapters(library, case), adapter)(case, inputs)
        return _fastest([timing.measure(case, call, expected) for call in calls])
    except RefusedError as error:
        return Measurement("refused", str(error))
    except Exception as error:
        return Measurement("failed", _describe(error))


def _warm_up(library: str, cases: Sequence[Case]) -> None:
    """The workers do this side by side. Later, each would load and compile kernels while the others wait."""
    for adapters in dict.fromkeys(_adapters(library, case) for case in cases):
        if hasattr(adapters, "warm_up"):
            adapters.warm_up([case for case in cases if _adapters(library, case) is adapters], _make_inputs)
    if library != FLOOR:
        for case in {type(case): case for case in reversed(cases)}.values():
            _inputs_and_reference(case)


def _serve(connection: Connection, library: str, path: Path | None, cases: Sequence[Case]) -> None:
    if path is not None:
        sys.path.insert(0, str(path))
    try:
        adapters = importlib.import_module(f"benchmark.contenders.{library}")
        torch.cuda.set_stream(torch.cuda.Stream())
    except Exception as error:
        status = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
        connection.send(Measurement(status, _describe(error)))
        return
    try:
        _warm_up(library, cases)
    except Exception:
        traceback.print_exc()  # the cases that this affects will fail on their own
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    connection.send(Ready(adapters.VERSION, torch.cuda.get_device_name()))

    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.sentinel not in wait((connection, parent.sentinel)):
        measurement = _measure(*connection.recv())
        torch.cuda.synchronize()  # after a fault on the GPU this raises, and a new worker takes over
        if torch.cuda.memory_reserved() > MAX_CACHED_BYTES:
            torch.cuda.empty_cache()
        connection.send(measurement)


class Worker:
    """The parent's handle on a library's process, which starts at once and is replaced if it dies."""

    def __init__(self, library: str, path: Path | None, cases: Sequence[Case], timeout: float) -> None:
        self._library, self._path, self._timeout = library, path, timeout
        self._starts = 0
        self._start(cases)

    def _start(self, cases: Sequence[Case]) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._library, self._path, cases), daemon=True
        )
        self._process.start()
        theirs.close()
        self._starts += 1
        self._state: Ready | Measurement | None = None

    def _receive(self, timeout: float) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
            reason = f"no answer in {timeout:g} s"
        except (EOFError, ConnectionError):
            self._process.join(timeout)
            reason = f"exit code {self._process.exitcode}"
        self.stop()
        self._state = Measurement("crashed", reason)
        return self._state

    def wait_until_ready(self) -> Ready | Measurement:
        """A measurement here says why the library cannot run."""
        if self._state is None:
            self._state = self._receive(4 * self._timeout)
        return self._state

    def measure(self, contender: str, case: Case) -> Measurement:
        state = self.wait_until_ready()
        if isinstance(state, Measurement):
            return state
        self._connection.send((contender, case))
        measurement: Measurement = self._receive(self._timeout)
        if measurement.status == "crashed" and self._starts < MAX_STARTS:
            self._start(cases=())
            self.wait_until_ready()  # its start-up must not disturb another worker's timing
        elif measurement.status == "crashed":
            self._state = Measurement("skipped", f"its library crashed {MAX_STARTS} times")
        return measurement

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
