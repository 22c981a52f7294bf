"""Times a whole decode step on random weights: INT4 in groups of 128, with a bf16 output head."""

import argparse
import statistics
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from benchmark.case import Case
from decodeops import formats
from decodeops.models import Decoder, Generation, ModelConfig, Speculation, layout

MODELS = {
    "Llama-3.1-8B": ModelConfig(128256, 4096, 14336, layers=32, heads=32, kv_heads=8, head_size=128),
    "Qwen2.5-0.5B": ModelConfig(
        151936, 896, 4864, layers=24, heads=14, kv_heads=2, head_size=64, qkv_bias=True, tied_embeddings=True
    ),
}
PROMPT_LENGTH, NEW_TOKENS = 390, 258  # The first two are not timed
MAX_LENGTH = 1024
FLOOR_READS = 10
LARGEST_READ = 2**32  # The floor kernel has 32-bit offsets. At this size, its time is in proportion


def random_model(config: ModelConfig, batch_size: int, batch_invariant: bool, device: str) -> Decoder:
    """The blocks have the same values, but each has its own copy, so none is served by the L2 cache."""

    def random(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return values.fill_(1) if "norm" in name else values.normal_(std=0.02)

    block = {name: random(name, shape) for name, shape in layout.block_shapes(config).items()}
    tensors = {layout.block_prefix(i) + name: block[name] for i in range(config.layers) for name in block}
    tensors[layout.FINAL_NORM] = random(layout.FINAL_NORM, (config.hidden_size,))
    for name in [layout.EMBEDDING] + [f"{layout.HEAD}.weight"] * (not config.tied_embeddings):
        tensors[name] = random(name, (config.vocab_size, config.hidden_size))
    model = Decoder(config, batch_size, MAX_LENGTH, device=device, batch_invariant=batch_invariant)
    model.load_weights(tensors, quantize=formats.quantize_int4)
    return model


def step_bytes(model: Decoder, batch_size: int) -> int:
    """What a step must read: the matrices, and the cache at its mean length."""
    layers = [model.head, *(layer for block in model.blocks for layer in block.children())]
    weights = sum(tensor.nbytes for layer in layers for tensor in layer.buffers())
    per_token = sum(block.k_cache[0, 0].nbytes + block.v_cache[0, 0].nbytes for block in model.blocks)
    return weights + batch_size * (PROMPT_LENGTH + NEW_TOKENS // 2) * per_token


def step_milliseconds(model: Decoder, batch_size: int, speculation: Speculation | None) -> float:
    """By the host's clock, so reading the tokens back is included."""
    prompts = torch.randint(model.config.vocab_size, (batch_size, PROMPT_LENGTH)).tolist()
    generation = Generation(model, prompts, NEW_TOKENS, speculation=speculation)
    for _ in generation:
        pass
    return 1000 * generation.seconds / generation.steps


def floor_milliseconds(size: int) -> float:
    from benchmark.contenders import floor  # Needs Triton, which comes only with a CUDA build of torch

    times, read_size = [], min(size, LARGEST_READ)
    for call in floor.read(cast(Case, SimpleNamespace(bytes_moved=read_size)), None):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(FLOOR_READS + 1)]
        for event in events:
            call.run(*call.arguments)
            event.record()
        torch.cuda.synchronize()
        times.append(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))
    return min(times) * size / read_size


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmark.step", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16], help="default: 1 and 16")
    parser.add_argument("--speculate", action="store_true", help="also time a step that verifies a draft")
    parser.add_argument("--batch-invariant", action="store_true", help="run the ops in that mode")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if min(args.batches) < 1:
        parser.error(f"a batch must have at least 1 row, got {min(args.batches)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    torch.manual_seed(0)

    columns = ["Shape", "Batch", "Step, ms", "Floor, ms", "Share of the floor", "Reserved / tensors"]
    columns += ["Step with a draft, ms"] * args.speculate
    print(f"{torch.cuda.get_device_name()}, context {PROMPT_LENGTH} to {PROMPT_LENGTH + NEW_TOKENS}\n")
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for name in args.models:
        torch.cuda.empty_cache()
        model = random_model(MODELS[name], max(args.batches), args.batch_invariant, "cuda")
        torch.cuda.empty_cache()
        memory = torch.cuda.memory_reserved() / sum(tensor.nbytes for tensor in model.buffers())
        for batch_size in args.batches:
            step = step_milliseconds(model, batch_size, None)
            floor = floor_milliseconds(step_bytes(model, batch_size))
            cells = [
                name,
                str(batch_size),
                f"{step:.3f}",
                f"{floor:.3f}",
                f"{floor / step:.0%}",
                f"{memory:.2f}",
            ]
            if args.speculate:
                cells.append(f"{step_milliseconds(model, batch_size, Speculation()):.3f}")
            print("|", " | ".join(cells), "|", flush=True)
        del model


if __name__ == "__main__":
    main()
