"""Times a whole decode step beside vLLM's, breaks ours down by op, and times speculation on a real model."""

import argparse
import datetime
import importlib.util
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmark.results import RESULTS_FOLDER
from benchmark.step import tables
from benchmark.step.job import Job, JobError
from benchmark.step.results import FILE_NAME, Record, Run
from benchmark.step.workload import SHAPES

PEER = "vllm"


def _peer_path(text: str) -> Path:
    library, _, folder = text.partition("=")
    if library != PEER or not folder or not Path(folder).is_dir():
        raise argparse.ArgumentTypeError(f"expected '{PEER}=' and a folder, got {text!r}")
    return Path(folder).resolve()


def _batch(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"a batch must have at least 1 row, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmark.step", description=__doc__)
    option = parser.add_argument
    option("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="default: all")
    option("--batches", nargs="+", type=_batch, default=[1, 16], help="default: 1 and 16")
    option(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face name or a folder, for speculation (default: %(default)s)",
    )
    option("--peer-path", type=_peer_path, metavar="vllm=DIR", help="a folder to put first on vLLM's path")
    option("--out", type=Path, default=RESULTS_FOLDER, help="default: benchmark/results")
    option("--start-timeout", type=float, default=600, help="seconds for all the engines to start")
    option("--timeout", type=float, default=120, help="seconds for each one's measurements")
    return parser


def _start_jobs(options: argparse.Namespace) -> dict[str, Job]:
    has_peer = options.peer_path is not None or importlib.util.find_spec(PEER) is not None
    batches, jobs = sorted(set(options.batches)), {}
    for shape in dict.fromkeys(options.shapes):
        jobs[f"decodeops, {shape}"] = Job("ours", shape, batches)
        if has_peer:
            jobs[f"{PEER}, {shape}"] = Job(PEER, shape, batches, path=options.peer_path)
    return jobs | {"decodeops, speculation": Job("speculation", options.model)}


def main() -> int:
    """Exits with 1 if decodeops itself fails, or if speculation changes a token in batch-invariant mode."""
    parser = _parser()
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    run, began = Run(datetime.date.today().isoformat()), time.monotonic()

    def collect(name: str, records: Iterator[Record], outcome: str) -> None:
        try:
            for record in records:
                run.add(name, record)
                if run.steps or run.speculation:  # A run that measures nothing leaves the last one's file
                    run.save(options.out / FILE_NAME)
        except JobError as error:
            outcome = run.failures[name] = str(error)
        print(f"[{time.monotonic() - began:.0f} s] {name}: {outcome}", file=sys.stderr)

    jobs = _start_jobs(options)
    try:
        for name, job in jobs.items():
            collect(name, job.start_up(began + options.start_timeout), "ready")
        for name in list(run.jobs):
            collect(name, jobs[name].take_turn(time.monotonic() + options.timeout), "measured")
    finally:
        for job in jobs.values():
            job.stop()

    if run.steps or run.speculation:
        run.save(options.out / FILE_NAME)
    print(tables.page(run))
    changed = any(result.batch_invariant and not result.same_tokens for result in run.speculation)
    return int(changed or any(not name.startswith(PEER) for name in run.failures))


if __name__ == "__main__":
    sys.exit(main())
