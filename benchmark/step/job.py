"""A process for each model of each engine. They start side by side, and then take turns on the GPU.

A job is a module whose `run` is a generator. It loads and warms up all that it needs before it yields
`Started`, and is resumed only when its turn has come.
"""

import importlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmark.step.results import Record


class JobError(Exception):
    pass


def _serve(connection: Connection, module: str, arguments: tuple[Any, ...], path: Path | None) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps an engine's log out of the tables
    if path is not None:
        sys.path.insert(0, str(path))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the processes that it starts itself
    try:
        records = importlib.import_module(f"benchmark.step.{module}").run(*arguments)
        connection.send(next(records))
        connection.recv()
        for record in records:
            connection.send(record)
        connection.send(None)
    except Exception as error:
        traceback.print_exc()
        connection.send(JobError(" ".join(f"{type(error).__name__}: {error}".split())[:300]))


class Job:
    """Deadlines are by `time.monotonic`. A job that fails or misses one is stopped, and raises `JobError`."""

    def __init__(self, module: str, *arguments: Any, path: Path | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, module, arguments, path))
        self._process.start()
        theirs.close()

    def start_up(self, deadline: float) -> Iterator[Record]:
        yield self._receive(deadline)

    def take_turn(self, deadline: float) -> Iterator[Record]:
        if self._process.is_alive():
            self._connection.send("go")
        while (record := self._receive(deadline)) is not None:
            yield record
        self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self, deadline: float) -> Any:
        try:
            in_time = self._connection.poll(max(deadline - time.monotonic(), 0))
            message = self._connection.recv() if in_time else JobError("it ran out of time")
        except (EOFError, ConnectionError):
            self.stop()
            message = JobError(f"it crashed with exit code {self._process.exitcode}")
        if isinstance(message, JobError):
            self.stop()
            raise message
        return message
