"""The `decodeops` command."""

import argparse
import dataclasses
import io
import os
import random
import sys
from collections.abc import Sequence

import torch

from decodeops import models
from decodeops.check import check
from decodeops.models.generation import check_room
from decodeops.models.projections import QUANTIZERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    try:
        if args.command == "check":
            return 0 if check(args.device) else 1
        return _generate_or_fail(args)
    except KeyboardInterrupt:
        print()
        return 130
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _generate_or_fail(args: argparse.Namespace) -> int:
    try:
        _generate(args)
    except BrokenPipeError:
        raise
    except ModuleNotFoundError as error:
        return _fail(f"{error}: pip install 'decodeops[generate]'")
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        return _fail(str(error))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="decodeops", description="CUDA kernels for LLM decoding.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
        return subparser

    command("check", "print the build and the device, and run each op against its reference")
    generate = command("generate", "stream a Qwen or Llama model's answer to a prompt")
    option = generate.add_argument
    option("prompt")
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
    return parser


def _sampling(args: argparse.Namespace) -> models.Sampling | None:
    names = (field.name for field in dataclasses.fields(models.Sampling))
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    return models.Sampling(**{"seed": random.getrandbits(32)} | given) if given else None


def _generate(args: argparse.Namespace) -> None:
    """The text goes to stdout, and all else to stderr."""
    sampling = _sampling(args)
    checkpoint = models.Checkpoint(args.model)
    tokenizer = checkpoint.tokenizer()
    prompt = models.encode_prompt(tokenizer, args.prompt)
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


def _fail(message: str) -> int:
    print("decodeops generate:", *message.split(), file=sys.stderr)
    return 1
