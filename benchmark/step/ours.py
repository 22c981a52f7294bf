"""Our decode step on random weights: INT4 with a bf16 output head."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import decodeops
from benchmark.step import breakdown, workload
from benchmark.step.results import Step
from decodeops.models import Decoder, Generation, ModelConfig, Speculation, layout

DEVICE = "cuda"
MAX_LENGTH = 512
SETUP_TOKENS = 2  # A generation does not time its prefill and its first step


def _random_model(config: ModelConfig, batch: int) -> Decoder:
    """The blocks have the same values, but each has its own copy, so none is served by the L2 cache."""

    def random(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
        return values.fill_(1) if "norm" in name else values.normal_(std=0.02)

    block = {name: random(name, shape) for name, shape in layout.block_shapes(config).items()}
    tensors = {layout.block_prefix(i) + name: block[name] for i in range(config.layers) for name in block}
    tensors[layout.FINAL_NORM] = random(layout.FINAL_NORM, (config.hidden_size,))
    for name in [layout.EMBEDDING] + [f"{layout.HEAD}.weight"] * (not config.tied_embeddings):
        tensors[name] = random(name, (config.vocab_size, config.hidden_size))
    model = Decoder(config, batch, MAX_LENGTH, device=DEVICE)
    quantize = partial(decodeops.formats.quantize_int4, group_size=workload.GROUP_SIZE)
    model.load_weights(tensors, quantize=quantize)
    return model


def _step_milliseconds(model: Decoder, prompts: list[list[int]], speculation: Speculation | None) -> float:
    """By the host's clock, so reading the tokens back is included."""
    generation = Generation(model, prompts, SETUP_TOKENS + workload.TIMED_STEPS, speculation=speculation)
    for _ in generation:
        pass
    return 1000 * generation.seconds / generation.steps


def steps(shape: str, batches: Sequence[int]) -> Iterator[Step]:
    torch.manual_seed(0)
    model = _random_model(ModelConfig.from_json(workload.SHAPES[shape]), max(batches))
    for batch in batches:
        prompts = workload.random_prompts(shape, [workload.FIRST_CONTEXT - SETUP_TOKENS] * batch)
        plain = statistics.median(_step_milliseconds(model, prompts, None) for _ in range(workload.REPEATS))
        shares = breakdown.shares(model, batch, plain)
        yield Step(shape, batch, plain, _step_milliseconds(model, prompts, Speculation()), shares)
