"""Runs families of cases on the libraries' workers, one measurement at a time."""

import datetime
import math
import platform
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

import torch

from benchmark import provenance
from benchmark.case import Family, Suite
from benchmark.contenders import CONTENDERS
from benchmark.jobs import Job, Stopwatch
from benchmark.results import CaseResult, Measurement, Run, SuiteResult
from benchmark.worker import Ready, Worker

SHAPES_PER_COMPILER = 2  # at least, since starting a process takes as long as compiling a few kernels


def _suites(families: Mapping[str, Family]) -> Iterator[Suite]:
    return (suite for family in families.values() for suite in family.suites)


def rehearsals(families: Mapping[str, Family]) -> dict[str, list[Job]]:
    """By library: the first case of each suite, which loads most of what the others need."""
    by_library = defaultdict(list)
    for suite in _suites(families):
        for name in suite.contenders:
            by_library[CONTENDERS[name].library].append(Job(name, suite.cases[0]))
    return by_library


def compilations(families: Mapping[str, Family], processes: int) -> Iterator[list[Job]]:
    """The jobs of each contender that compiles, dealt out so that no two processes get the same weights."""
    groups: dict[str, dict[Hashable, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for suite in _suites(families) if processes else ():
        yield from ([Job(name, suite.cases[0])] for name in suite.contenders if CONTENDERS[name].is_ptx)
        for name in filter(lambda name: CONTENDERS[name].compiles, suite.contenders):
            for part in (part for case in suite.cases for part in case.parts):
                groups[name][part.shared].append(Job(name, part))
    for by_weights in groups.values():
        shapes = list(by_weights.values())
        shares = min(processes, math.ceil(len(shapes) / SHAPES_PER_COMPILER))
        for share in range(shares):
            yield [job for jobs in shapes[share::shares] for job in jobs]


class Runner:
    def __init__(
        self, families: Mapping[str, Family], paths: Mapping[str, Path], compilers: int, timeout: float
    ):
        self._workers = {
            library: Worker(library, paths.get(library), jobs, timeout)
            for library, jobs in rehearsals(families).items()
        }
        self._compilers = []
        for jobs in compilations(families, compilers):
            library = CONTENDERS[jobs[0].contender].library
            self._compilers.append(Worker(library, paths.get(library), jobs, timeout, only_compiles=True))

    def begin(self) -> Run:
        """Workers start side by side, and nothing is timed until the last of them is idle."""
        start = time.perf_counter()
        now = datetime.datetime.now(datetime.timezone.utc)
        command = shlex.join(["python", "-m", "benchmark", *sys.argv[1:]])
        run = Run(
            f"{now:%Y-%m-%d %H:%M:%S}",
            "",
            command,
            {"Python": platform.python_version(), "torch": torch.__version__},
        )
        seconds = {}
        for library, worker in self._workers.items():
            state = worker.wait_until_ready()
            if isinstance(state, Ready):
                run.device, run.versions[library], seconds[library] = (
                    state.device,
                    state.version,
                    state.seconds,
                )
                run.environment |= state.environment
            else:
                print(f"{library} {state.status}: {state.note}", file=sys.stderr)
        for compiler in self._compilers:
            if isinstance(state := compiler.wait_until_ready(), Ready):
                seconds["compiling"] = max(seconds.get("compiling", 0), state.seconds)
            compiler.stop()
        if not run.device:
            sys.exit("nothing can run")
        run.versions["driver"] = provenance.driver_version()
        print(
            f"Start-up took {time.perf_counter() - start:.1f} s, side by side: {_listed(seconds)}.",
            flush=True,
        )
        return run

    def _run_suite(
        self, suite: Suite, run: Run, by_contender: Stopwatch, by_activity: Stopwatch
    ) -> SuiteResult:
        result = SuiteResult(suite.name, suite.title, suite.headline, suite.variant_of)
        crashed = set()
        for case in suite.cases:
            measured = CaseResult(
                case.name, case.column, case.bytes_moved, case.flops, case.bound_microseconds, run.began
            )
            for name in suite.contenders:
                if name in crashed:  # or it would use up the restarts of its library's other contenders
                    measured.measurements[name] = Measurement("skipped", "it crashed earlier in this suite")
                    continue
                with by_contender(name):
                    measurement, seconds = self._workers[CONTENDERS[name].library].measure(Job(name, case))
                measured.measurements[name] = measurement
                for activity, spent in seconds.items():
                    by_activity.seconds[activity] += spent
                if measurement.status == "crashed":
                    crashed.add(name)
            result.cases.append(measured)
        return result

    def run_family(self, family: Family, run: Run) -> Iterator[SuiteResult]:
        by_suite, by_contender, by_activity = Stopwatch(), Stopwatch(), Stopwatch()
        for suite in family.suites:
            with by_suite(suite.name):
                result = self._run_suite(suite, run, by_contender, by_activity)
            print(f"{suite.name}: {by_suite.seconds[suite.name]:.1f} s", file=sys.stderr)
            yield result
        print(
            f"{family.title} took {sum(by_suite.seconds.values()):.1f} s.",
            f"By activity: {_listed(by_activity.seconds)}.",
            f"By contender: {_listed(by_contender.seconds)}.",
            flush=True,
        )

    def stop(self) -> None:
        for worker in (*self._workers.values(), *self._compilers):
            worker.stop()


def _listed(seconds: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {seconds[name]:.1f}" for name in sorted(seconds, key=lambda name: -seconds[name])
    )
