"""Times a decode step of the library's own decoder, breaks it down, and times speculation."""

import argparse
import sys
from pathlib import Path

import torch

from benchmark.conditions import Conditions
from benchmark.results import RESULTS_FOLDER
from benchmark.serving.results import saved_runs
from benchmark.step import ours, report, speculation
from benchmark.step.results import FILE_NAME, StepRun
from benchmark.step.workload import WEIGHTS
from decodeops import models


def _batch(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"a batch must have at least 1 row, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmark.step", description=__doc__)
    option = parser.add_argument
    option("--shapes", nargs="*", choices=WEIGHTS, default=list(WEIGHTS), help="default: all")
    option("--batches", nargs="+", type=_batch, default=[1, 8, 32], help="default: 1, 8 and 32")
    option(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face name or a folder, for speculation (default: %(default)s)",
    )
    option("--out", type=Path, default=RESULTS_FOLDER, help="default: benchmark/results")
    return parser


def main() -> int:
    """Exits with 1 if speculation changes a token in batch-invariant mode."""
    parser = _parser()
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    checkpoint = models.Checkpoint(options.model)  # A wrong name fails before the long part
    options.out.mkdir(parents=True, exist_ok=True)

    torch.cuda.set_stream(torch.cuda.Stream())
    run = StepRun(Conditions.current(parser.prog), Path(options.model).name)
    for shape in dict.fromkeys(options.shapes):
        for weights in WEIGHTS[shape]:
            run.steps += ours.steps(shape, weights, sorted(set(options.batches)))
            run.save(options.out / FILE_NAME)
    run.speculation += speculation.comparisons(checkpoint)
    run.save(options.out / FILE_NAME)
    print(report.page(run, saved_runs(options.out)))
    return int(any(result.batch_invariant and not result.same_tokens for result in run.speculation))


if __name__ == "__main__":
    sys.exit(main())
