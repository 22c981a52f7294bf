"""Checks, then times, each case beside the floor and every installed peer."""

import argparse
import datetime
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from tqdm import tqdm

from benchmark import chart, tables
from benchmark.case import Case, Suite
from benchmark.cases import SUITES
from benchmark.contenders import CONTENDERS
from benchmark.results import FLOOR, RESULTS_FOLDER, CaseResult, Measurement, Run, SuiteResult, is_ours
from benchmark.worker import Ready, Worker

LIBRARIES = sorted({contender.library for contender in CONTENDERS.values()})


def _peer_path(text: str) -> tuple[str, Path]:
    library, _, folder = text.partition("=")
    if library not in LIBRARIES or not folder or not Path(folder).is_dir():
        raise argparse.ArgumentTypeError(f"expected one of {LIBRARIES}, '=' and a folder, got {text!r}")
    return library, Path(folder).resolve()


def _earlier_run(text: str) -> Run:
    try:
        return Run.load(Path(text))
    except (OSError, KeyError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text} is not a run's results.json: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmark", description=__doc__)
    for name in ("suites", "cases", "contenders"):
        parser.add_argument(
            f"--{name}", nargs="+", default=["*"], metavar="GLOB", help=f"the {name} to run (default: all)"
        )
    parser.add_argument("--list", action="store_true", help="print what would run")
    parser.add_argument(
        "--peer-path",
        type=_peer_path,
        action="append",
        default=[],
        metavar="LIBRARY=DIR",
        help="a folder to put first on that library's import path",
    )
    parser.add_argument(
        "--baseline",
        type=_earlier_run,
        metavar="JSON",
        help="print, for comparison, an earlier run's times of the floor and peers that this one leaves out",
    )
    parser.add_argument("--out", type=Path, default=RESULTS_FOLDER, help="default: benchmark/results")
    parser.add_argument("--no-chart", action="store_true")
    parser.add_argument(
        "--timeout", type=float, default=600, help="seconds for a measurement; a worker gets 4x to start"
    )
    return parser


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _select(options: argparse.Namespace) -> list[Suite]:
    known = {
        "suites": [suite.name for suite in SUITES],
        "cases": [case.name for suite in SUITES for case in suite.cases],
        "contenders": list(CONTENDERS),
    }
    for kind, names in known.items():
        for pattern in getattr(options, kind):
            if not any(fnmatchcase(name, pattern) for name in names):
                sys.exit(f"--{kind}: nothing matches {pattern!r}; see --list")
    narrowed = (
        replace(
            suite,
            cases=[case for case in suite.cases if _matches(case.name, options.cases)],
            contenders=[name for name in suite.contenders if _matches(name, options.contenders)],
        )
        for suite in SUITES
        if _matches(suite.name, options.suites)
    )
    suites = [suite for suite in narrowed if suite.cases and suite.contenders]
    if not suites:
        sys.exit("no suite has both such a case and such a contender; see --list")
    return suites


def _start_workers(suites: Sequence[Suite], paths: dict[str, Path], timeout: float) -> dict[str, Worker]:
    cases: dict[str, list[Case]] = defaultdict(list)
    for suite in suites:
        for library in dict.fromkeys(CONTENDERS[name].library for name in suite.contenders):
            cases[library] += suite.cases
    return {library: Worker(library, paths.get(library), cases[library], timeout) for library in cases}


def _begin_run(workers: dict[str, Worker]) -> Run:
    """Workers start side by side, and nothing is timed until the last of them is idle."""
    run = Run(datetime.date.today().isoformat(), device="", versions={})
    for library, worker in workers.items():
        state = worker.wait_until_ready()
        if isinstance(state, Ready):
            run.device, run.versions[library] = state.device, state.version
        else:
            print(f"{library} {state.status}: {state.note}", file=sys.stderr)
    if not run.versions:
        sys.exit("nothing can run")
    return run


def _run_suites(suites: Sequence[Suite], workers: dict[str, Worker], run: Run, path: Path) -> None:
    floors: dict[tuple[int, bool, str], Measurement] = {}

    def measure(contender: str, case: Case) -> Measurement:
        worker = workers[CONTENDERS[contender].library]
        if contender != FLOOR:
            return worker.measure(contender, case)
        traffic = case.bytes_moved, case.from_l2, case.link
        if traffic not in floors:
            floors[traffic] = worker.measure(contender, case)
        return floors[traffic]

    total = sum(len(suite.cases) for suite in suites)
    with tqdm(total=total, unit="case", mininterval=0.1 if sys.stderr.isatty() else 10) as progress:
        for suite in suites:
            progress.set_description(suite.name, refresh=False)
            result = SuiteResult(suite.name, suite.title, suite.headline, suite.variant_of)
            for case in suite.cases:
                measurements = {name: measure(name, case) for name in suite.contenders}
                result.cases.append(CaseResult(case.name, case.bytes_moved, measurements))
                progress.update()
            run.suites.append(result)
            run.save(path)  # an interrupted run keeps its finished suites


def main() -> int:
    """Exits with 1 if decodeops itself fails a case."""
    options = _parser().parse_args()
    suites = _select(options)
    if options.list:
        for suite in suites:
            print(
                f"{suite.name} ({', '.join(suite.contenders)})\n    {', '.join(c.name for c in suite.cases)}"
            )
        return 0

    options.out.mkdir(parents=True, exist_ok=True)
    workers = _start_workers(suites, dict(options.peer_path), options.timeout)
    try:
        run = _begin_run(workers)
        _run_suites(suites, workers, run, options.out / "results.json")
    finally:
        for worker in workers.values():
            worker.stop()

    (options.out / "results.md").write_text(tables.page(run))
    if not options.no_chart:
        chart.draw(run, options.out / "speed.svg")
    if options.baseline is not None:
        run.fill_from(options.baseline)
    print(tables.page(run), end="")
    cases = (case for suite in run.suites for case in suite.cases)
    return int(any(is_ours(name) and not m.ok for case in cases for name, m in case.measurements.items()))


if __name__ == "__main__":
    sys.exit(main())
