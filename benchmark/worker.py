"""A process for each library: their dependencies conflict, and a crash must not end the run.

Workers are forked, which saves importing torch again, so the parent must never initialise CUDA.
"""

import importlib
import multiprocessing
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmark import jobs, provenance
from benchmark.jobs import Job
from benchmark.results import Measurement

MAX_STARTS = 4
MAX_IDLE_SHARE = 0.08  # of GPU memory, that a worker has freed but keeps while the others have their turn


class Ready(NamedTuple):
    version: str
    device: str
    environment: dict[str, str]  # with what the library has set for itself
    seconds: float


def _release_idle_memory() -> None:
    statistics = torch.cuda.memory_stats_as_nested_dict()
    reserved, allocated = (
        statistics[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated")
    )
    if reserved - allocated > MAX_IDLE_SHARE * torch.cuda.get_device_properties().total_memory:
        torch.cuda.empty_cache()


def _serve(
    connection: Connection, library: str, path: Path | None, rehearsals: Sequence[Job], only_compiles: bool
) -> None:
    start = time.perf_counter()
    if path is not None:
        sys.path.insert(0, str(path))
    try:
        adapters = importlib.import_module(f"benchmark.contenders.{library}")
        torch.cuda.set_stream(torch.cuda.Stream())
    except Exception as error:
        status = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
        connection.send(Measurement(status, jobs.describe(error)))
        return
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")  # for the references: its error is a fortieth of the tolerance
    for job in rehearsals:
        jobs.rehearse(job, with_reference=not only_compiles)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    device, seconds = torch.cuda.get_device_name(), time.perf_counter() - start
    connection.send(Ready(adapters.VERSION, device, provenance.environment(), seconds))

    parent = multiprocessing.parent_process()
    assert parent is not None
    while not only_compiles and parent.sentinel not in wait((connection, parent.sentinel)):
        stopwatch = jobs.Stopwatch()
        measurement = jobs.measure(connection.recv(), stopwatch)
        torch.cuda.synchronize()  # after a fault on the GPU this raises, and a new worker takes over
        _release_idle_memory()
        connection.send((measurement, dict(stopwatch.seconds)))


class Worker:
    """The parent's handle on a library's process, which starts at once and is replaced if it dies.

    It first rehearses some jobs. Workers do that side by side, whereas later each would load and compile its
    kernels while the others wait. One that `only_compiles` ends after that.
    """

    def __init__(
        self,
        library: str,
        path: Path | None,
        rehearsals: Sequence[Job],
        timeout: float,
        only_compiles: bool = False,
    ) -> None:
        self._library, self._path, self._timeout = library, path, timeout
        self._starts = 0
        self._start(rehearsals, only_compiles)

    def _start(self, rehearsals: Sequence[Job] = (), only_compiles: bool = False) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        arguments = theirs, self._library, self._path, rehearsals, only_compiles
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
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

    def measure(self, job: Job) -> tuple[Measurement, dict[str, float]]:
        """Also gives the seconds that the worker spent, by activity."""
        state = self.wait_until_ready()
        if isinstance(state, Measurement):
            return state, {}
        self._connection.send(job)
        answer = self._receive(self._timeout)
        if not isinstance(answer, Measurement):
            return answer
        if self._starts < MAX_STARTS:
            self._start()
            self.wait_until_ready()  # its start-up must not disturb another worker's timing
        else:
            self._state = Measurement("skipped", f"its library crashed {MAX_STARTS} times")
        return answer, {}

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
