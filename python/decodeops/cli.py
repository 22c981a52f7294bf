"""The `decodeops` command."""

import argparse
from collections.abc import Sequence

import torch

from decodeops.check import check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="decodeops", description="CUDA kernels for LLM decoding.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "print the build and the device, and run each op against its reference"
    check_parser = commands.add_parser("check", help=summary, description=summary)
    check_parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    device = parser.parse_args(argv).device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        check_parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    return 0 if check(device) else 1
