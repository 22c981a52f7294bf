"""What a worker does with a contender and a case: rehearse it, or check and time it."""

import functools
import importlib.util
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from benchmark import timing
from benchmark.case import Case
from benchmark.contenders import CONTENDERS, Call, RefusedError
from benchmark.results import Measurement

DEVICE = "cuda"


class Job(NamedTuple):
    contender: str
    case: Case


class Stopwatch:
    """Adds up where the seconds go."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - start


def describe(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].splitlines()[0][:300]


def _make_inputs(part: Case) -> Any:
    """Every worker draws the same inputs, which is quicker than sending them."""
    return part.make_inputs(torch.Generator(DEVICE).manual_seed(0))


@functools.lru_cache(maxsize=1)
def _inputs_and_references(case: Case) -> tuple[list[Any], list[torch.Tensor]]:
    inputs = [_make_inputs(part) for part in case.parts]
    references = [part.reference(each) for part, each in zip(case.parts, inputs, strict=True)]
    torch.cuda.synchronize()
    return inputs, references


def _settings(job: Job, inputs: Sequence[Any]) -> Iterator[tuple[Call, ...]]:
    """For each of the contender's settings, a call for each part."""
    library, name = CONTENDERS[job.contender][:2]
    general = f"benchmark.contenders.{library}"
    special = f"{general}_{type(job.case.parts[0]).__module__.rpartition('.')[2]}"
    adapter = getattr(
        importlib.import_module(special if importlib.util.find_spec(special) else general), name
    )
    return zip(*map(adapter, job.case.parts, inputs), strict=True)


def rehearse(job: Job, with_reference: bool) -> None:
    """Loads or compiles the job's kernels. Whatever goes wrong is recorded when it is measured."""
    try:
        inputs = (
            _inputs_and_references(job.case)[0] if with_reference else list(map(_make_inputs, job.case.parts))
        )
        for calls in _settings(job, inputs):
            for call in calls:
                call.run(*call.arguments)
    except RefusedError:
        pass
    except Exception as error:
        print(f"{job.contender}, {job.case.name}: {describe(error)}", file=sys.stderr)
    _inputs_and_references.cache_clear()  # a call may have changed them


@functools.cache
def _print_once(text: str) -> None:
    print(text, file=sys.stderr)


def _failure(error: Exception) -> Measurement:
    if isinstance(error, RefusedError):
        return Measurement(error.status, str(error))
    _print_once("".join(traceback.format_exception(error)))
    return Measurement("missing" if isinstance(error, ModuleNotFoundError) else "failed", describe(error))


def fastest(by_setting: dict[str, Measurement]) -> Measurement:
    """The best that passed its check. It names the settings that have no time, since one might be faster."""
    passed = [each for each in by_setting.values() if each.ok]
    if not passed:
        return next(iter(by_setting.values()))
    untimed = "; ".join(f"{setting}: {each.status}" for setting, each in by_setting.items() if not each.ok)
    return replace(min(passed, key=lambda each: each.microseconds or 0), untimed=untimed)


def measure(job: Job, stopwatch: Stopwatch) -> Measurement:
    case, by_setting = job.case, {}
    try:
        with stopwatch("inputs and references"):
            inputs, references = _inputs_and_references(case)
        with stopwatch("plans and repacking"):
            settings = list(_settings(job, inputs))
    except Exception as error:
        return _failure(error)
    for calls in settings:
        try:
            with stopwatch("timing"):
                result = timing.measure_in_turn(case, list(map(timing.Part, case.parts, calls, references)))
        except Exception as error:
            result = _failure(error)
        by_setting[calls[0].setting] = result
    return fastest(by_setting)
