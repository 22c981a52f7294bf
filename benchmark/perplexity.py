"""Measures what each quantiser costs a language model, as its perplexity on a text."""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from decodeops.linear import Fp4Linear, Int4Linear, quantize_linears

QUANTISERS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "INT4, rounded": {"layer_type": Int4Linear},
    "INT4, searched": {"layer_type": Int4Linear, "search": True},
    "INT4 with zero points, rounded": {"layer_type": Int4Linear, "symmetric": False},
    "INT4 with zero points, searched": {"layer_type": Int4Linear, "symmetric": False, "search": True},
    "NVFP4": {"layer_type": Fp4Linear},
}


def perplexity(model: nn.Module, windows: Tensor) -> float:
    """Each of the windows [count, length] starts afresh, and all its tokens but the first are scored."""
    losses = [
        F.cross_entropy(model(window[None], use_cache=False).logits[0, :-1], window[1:]) for window in windows
    ]
    return math.exp(torch.stack(losses).mean().item())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmark.perplexity",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file, which is read from its start")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--windows", type=int, default=8, help="how many to score")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window")
    parser.add_argument("--group-size", type=int, default=128, help="of INT4")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run"
    )
    return parser


@torch.no_grad()
def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.windows < 1 or args.length < 2:
        parser.error(f"needs at least 1 window of 2 tokens, got {args.windows} of {args.length}")
    count = args.windows * args.length
    text = args.text.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, truncation=True, max_length=count).input_ids
    if len(tokens) < count:
        parser.error(f"{args.text} has {len(tokens)} tokens, and the windows need {count}")
    windows = torch.tensor(tokens, device=args.device).view(args.windows, args.length)
    original: nn.Module = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    original.to(args.device)

    print("| Weights | Perplexity |\n| --- | --- |")
    for name, options in QUANTISERS.items():
        model = copy.deepcopy(original)
        if options is not None:
            groups = {"group_size": args.group_size} if options["layer_type"] is Int4Linear else {}
            quantize_linears(model, skip=["lm_head"], **options, **groups)
        # With fp32 activations, the rounding of the weights is all that differs.
        print(f"| {name} | {perplexity(model.float(), windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()
