"""The `decodeops` command."""

import argparse
import dataclasses
import io
import os
import random
import re
import signal
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from decodeops import __version__, models
from decodeops.check import check
from decodeops.linear._stored_names import some
from decodeops.linear.recipe import FORMATS, Recipe
from decodeops.models.generation import check_room
from decodeops.models.projections import QUANTIZERS
from decodeops.models.quantize import quantize_folder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if args.device != "cpu":
        index, count = torch.device(args.device).index, torch.cuda.device_count()
        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} sees no CUDA GPU")
        if index is not None and index >= count:
            parser.error(f"there is no {args.device}: the last GPU that torch sees is cuda:{count - 1}")
    try:
        # Streams and graphs belong to the current GPU.
        with nullcontext() if args.device == "cpu" else torch.cuda.device(args.device):
            if args.command == "check":
                return 0 if check(args.device) else 1
            return _run_or_fail(args)
    except KeyboardInterrupt:
        print()
        return 130
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run_or_fail(args: argparse.Namespace) -> int:
    try:
        {"generate": _generate, "quantize": _quantize}[args.command](args)
    except BrokenPipeError:
        raise
    except ModuleNotFoundError as error:
        return _fail(args, f"{error}: pip install 'decodeops[generate]'")
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        return _fail(args, str(error))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="decodeops", description="CUDA kernels for LLM decoding.")
    parser.add_argument("--version", action="version", version=f"decodeops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument(
            "--device", type=_device, help="cpu, cuda or cuda:N (default: the GPU, if there is one)"
        )
        return subparser

    command("check", "print the build and the device, and run each op against its reference")
    generate = command("generate", "stream a Llama, Mistral or Qwen model's answer to a prompt")
    option = generate.add_argument
    option("prompt", nargs="?", help="read from stdin if it is - or left out")
    option("--system", metavar="TEXT", help="a system prompt, for the model's chat template")
    option("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    option("--max-new-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
    option("--quantize", choices=QUANTIZERS, help="round the blocks' matrices to 4 or 8 bits while loading")
    option("--speculate", action="store_true", help="draft tokens by looking them up in the text so far")
    option("--batch-invariant", action="store_true", help="keep --speculate from changing any token")
    option("--dtype", choices=["bfloat16", "float16"], help="default: the checkpoint's")

    summary = "Any of these turns sampling on. Without them, each token is the likeliest."
    option = generate.add_argument_group("sampling", summary).add_argument
    option("--temperature", type=float, metavar="T", help="divide the logits by T (default: 1)")
    option("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    option("--top-p", type=float, metavar="P", help="then keep the fewest that hold P of the probability")
    option("--min-p", type=float, metavar="P", help="then keep those at least P times as likely as the first")
    option("--seed", type=int, help="default: a new one, which is printed")

    option = command("quantize", "write a model's weights in 4 or 8 bits, as compressed-tensors").add_argument
    option("model", help="a Hugging Face name or a folder")
    option("folder", type=Path, help="where to write it")
    option("--format", choices=FORMATS, default="int4", help="default: %(default)s")
    option(
        "--group-size", type=int, choices=[32, 64, 128], default=128, help="of INT4 (default: %(default)s)"
    )
    summary = "INT4 without zero points (default: only for a model with experts)"
    option("--symmetric", action=argparse.BooleanOptionalAction, help=summary)
    option("--search", action="store_true", help="give each group of INT4 the range with the least error")
    option("--skip", action="append", default=[], metavar="PATTERN", help="leave the layers of this name")
    option("--overwrite", action="store_true", help="replace the quantised model that the folder holds")
    return parser


def _device(text: str) -> str:
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, got {text!r}")
    return text


def _quantize(args: argparse.Namespace) -> None:
    recipe = Recipe(args.format, args.group_size, args.symmetric, args.search, args.skip)
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # To remove the draft
    try:
        done = quantize_folder(
            args.model, args.folder, recipe, device=args.device, overwrite=args.overwrite, progress=True
        )
    finally:
        signal.signal(signal.SIGTERM, before)
    by_reason = defaultdict(list)
    for name, reason in done.left.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        print(f"Not quantised ({reason}): {some(names)}", file=sys.stderr)
    kind = args.format.upper()
    if args.format == "int4":
        kind += f" in groups of {done.layout.group_size}" if done.layout.group_size else ""
        kind += "" if done.layout.symmetric else ", with zero points"
    sizes = f"{done.bytes_read / 1e6:,.0f} MB became {done.bytes_written / 1e6:,.0f} MB"
    print(f"Wrote {args.folder}: {done.matrices} matrices in {kind}; {sizes}", file=sys.stderr)


def _read_prompt(given: str | None) -> str:
    if given not in (None, "-"):
        return given
    if sys.stdin is None or (given is None and sys.stdin.isatty()):
        raise ValueError("give a prompt, or pipe one in")
    try:
        text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"the prompt is not valid UTF-8, at byte {error.start}") from None
    if not text.strip():
        raise ValueError("the prompt on stdin is empty")
    return text.rstrip("\n")  # As the shell's $(...) would


def _sampling(args: argparse.Namespace) -> models.Sampling | None:
    names = (field.name for field in dataclasses.fields(models.Sampling))
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    return models.Sampling(**{"seed": random.getrandbits(32)} | given) if given else None


def _generate(args: argparse.Namespace) -> None:
    """The text goes to stdout, and all else to stderr."""
    sampling, text = _sampling(args), _read_prompt(args.prompt)
    checkpoint = models.Checkpoint(args.model)
    tokenizer = checkpoint.tokenizer()
    prompt = models.encode_prompt(tokenizer, text, args.system)
    if (last := max(prompt, default=0)) >= (count := checkpoint.config.vocab_size):
        raise ValueError(f"the tokenizer gives the id {last}, but the config has vocab_size={count}")
    if not tokenizer.chat_template:
        print(f"{args.model} has no chat template, so it continues the prompt as it is", file=sys.stderr)
    speculation = models.Speculation() if args.speculate else None
    context = checkpoint.config.max_positions
    model = models.load(
        checkpoint,
        max_length=check_room(len(prompt), args.max_new_tokens, speculation, context, "the model's context"),
        device=args.device,
        dtype=args.dtype and getattr(torch, args.dtype),
        quantize=args.quantize,
        batch_invariant=args.batch_invariant,
        progress=True,
    )

    if unused := [key for key in checkpoint.generation_settings if not (key == "do_sample" and sampling)]:
        settings = ", ".join(f"{key}={checkpoint.generation_settings[key]}" for key in unused)
        print(f"{args.model} suggests {settings}, but only this command's options are used", file=sys.stderr)
    ends = {*model.config.end_tokens, tokenizer.eos_token_id}
    generation = models.Generation(
        model, [prompt], args.max_new_tokens, end_tokens=ends, speculation=speculation, sampling=sampling
    )
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the answer's script
        sys.stdout.reconfigure(errors="backslashreplace")
    for text in models.stream_text(
        tokenizer, (token for (new,) in generation for token in new if token not in ends)
    ):
        print(text, end="", flush=True)
    print(flush=True)

    report = f"{len(generation.tokens[0])} tokens"
    if generation.steps:
        report += f", {generation.tokens_per_second:.1f} tokens/s"
    if speculation:
        report += "; {} of {} drafted tokens accepted".format(*generation.draft_counts())
    if sampling:
        report += f"; seed {sampling.seed}"
    if generation.tokens[0][-1] not in ends:
        report += "; cut off by --max-new-tokens"
    print(report, file=sys.stderr)


def _fail(args: argparse.Namespace, message: str) -> int:
    print(f"decodeops {args.command}:", *message.split(), file=sys.stderr)
    return 1
