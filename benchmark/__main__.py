"""Checks, then times, each case beside every installed peer, and merges the results into the stored ones."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmark import tables
from benchmark.case import Family
from benchmark.cases import FAMILIES
from benchmark.contenders import CONTENDERS
from benchmark.results import OPS_FOLDER, OURS, FamilyResult, path_of
from benchmark.runner import Runner

LIBRARIES = sorted({contender.library for contender in CONTENDERS.values()})


def _peer_path(text: str) -> tuple[str, Path]:
    library, _, folder = text.partition("=")
    if library not in LIBRARIES or not folder or not Path(folder).is_dir():
        raise argparse.ArgumentTypeError(f"expected one of {LIBRARIES}, '=' and a folder, got {text!r}")
    return library, Path(folder).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmark", description=__doc__)
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)} (default: all)"
    )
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
    parser.add_argument("--out", type=Path, default=OPS_FOLDER, help="default: benchmark/results/ops")
    parser.add_argument(
        "--compilers",
        type=int,
        default=12,
        metavar="N",
        help="the most processes in which a peer compiles its kernels; 0 suits warm caches (default: 12)",
    )
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds for a measurement; a worker gets 4x to start"
    )
    return parser


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _select(options: argparse.Namespace) -> dict[str, Family]:
    if unknown := set(options.families) - set(FAMILIES):
        sys.exit(f"no family is called {min(unknown)!r}: choose from {', '.join(FAMILIES)}")
    families = {name: FAMILIES[name] for name in options.families or FAMILIES}
    suites = [suite for family in families.values() for suite in family.suites]
    known = {
        "suites": [suite.name for suite in suites],
        "cases": [case.name for suite in suites for case in suite.cases],
        "contenders": list(CONTENDERS),
    }
    for kind, names in known.items():
        for pattern in getattr(options, kind):
            if not any(fnmatchcase(name, pattern) for name in names):
                sys.exit(f"--{kind}: nothing matches {pattern!r}; see --list")

    selected = {}
    for name, family in families.items():
        narrowed = (
            replace(
                suite,
                cases=[case for case in suite.cases if _matches(case.name, options.cases)],
                contenders=[name for name in suite.contenders if _matches(name, options.contenders)],
            )
            for suite in family.suites
            if _matches(suite.name, options.suites)
        )
        if suites := [suite for suite in narrowed if suite.cases and suite.contenders]:
            selected[name] = Family(family.title, suites)
    if not selected:
        sys.exit("no suite has both such a case and such a contender; see --list")
    return selected


def _run(families: Mapping[str, Family], options: argparse.Namespace) -> list[FamilyResult]:
    stored = {
        name: FamilyResult.load(each.title, path_of(name, options.out)) for name, each in families.items()
    }
    has_all_peers = options.contenders == ["*"]
    results = []
    runner = Runner(families, dict(options.peer_path), options.compilers, options.timeout)
    try:
        run = runner.begin()
        for name, family in families.items():
            result = FamilyResult(family.title, runs=[run])
            for suite in runner.run_family(family, run):
                result.suites.append(suite)
                if has_all_peers:  # after each suite, so that an interrupted run keeps its finished ones
                    stored[name].merged(result, FAMILIES[name].suites).save(path_of(name, options.out))
            result.borrow_peers(stored[name])
            results.append(result)
    finally:
        runner.stop()
    print(f"\n{tables.page(results)}")
    if not has_all_peers:
        print(
            "With --contenders nothing is stored, and the other peers' times are those of the stored results."
        )
    return results


def main() -> int:
    """Exits with 1 if decodeops itself fails a case that it takes."""
    options = _parser().parse_args()
    families = _select(options)
    if options.list:
        for name, family in families.items():
            for suite in family.suites:
                cases = "; ".join(case.name for case in suite.cases)
                print(f"{name}: {suite.name} ({', '.join(suite.contenders)})\n    {cases}")
        return 0
    cases_run = (
        case for family in _run(families, options) for suite in family.suites for case in suite.cases
    )
    statuses = {case.measurements[OURS].status for case in cases_run if OURS in case.measurements}
    return int(bool(statuses - {"ok", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
