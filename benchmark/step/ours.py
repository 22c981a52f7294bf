"""Our decode step on random weights, with a bf16 output head."""

import copy
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import decodeops
from benchmark.step import breakdown, workload
from benchmark.step.results import Step
from decodeops.models import Decoder, Generation, ModelConfig, Speculation, generation, layout
from decodeops.models.projections import Quantizer

DEVICE = "cuda"
MAX_LENGTH = 512
SETUP_TOKENS = 2  # A generation does not time its prefill and its first step
QUANTIZERS: dict[str, str | Quantizer | None] = {
    "int4": partial(decodeops.formats.quantize_int4, group_size=workload.GROUP_SIZE),
    "fp8": "fp8",
    "bf16": None,
}


def _random_model(config: ModelConfig, weights: str, batch: int) -> Decoder:
    """The blocks have the same values, but each has its own copy, so none is served by the L2 cache."""

    def random(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
        return values.fill_(1) if "norm" in name else values.normal_(std=0.02)

    shapes = layout.block_shapes(config, layout.block_prefix(0))
    tensors = {name: random(name, shape) for name, shape in shapes.items()}
    tensors[layout.FINAL_NORM] = random(layout.FINAL_NORM, (config.hidden_size,))
    for name in [layout.EMBEDDING] + [f"{layout.HEAD}.weight"] * (not config.tied_embeddings):
        tensors[name] = random(name, (config.vocab_size, config.hidden_size))
    model = Decoder(dataclasses.replace(config, layers=1), batch, MAX_LENGTH, device=DEVICE)
    model.load_weights(tensors, quantize=QUANTIZERS[weights])
    model.blocks += [copy.deepcopy(model.blocks[0]) for _ in range(config.layers - 1)]
    return model


def _step_milliseconds(
    model: Decoder, prompts: list[list[int]], speculation: Speculation | None = None
) -> float:
    """By the host's clock, so reading the tokens back is included."""
    run = Generation(model, prompts, SETUP_TOKENS + workload.TIMED_STEPS, speculation=speculation)
    for _ in run:
        pass
    return 1000 * run.seconds / run.steps


def steps(shape: str, weights: str, batches: Sequence[int]) -> Iterator[Step]:
    torch.manual_seed(0)
    model = _random_model(ModelConfig.from_json(workload.ALL_SHAPES[shape]), weights, max(batches))
    for batch in batches:
        prompts = workload.random_prompts(shape, [workload.FIRST_CONTEXT - SETUP_TOKENS] * batch)
        plain = statistics.median(_step_milliseconds(model, prompts) for _ in range(workload.REPEATS))
        shares = breakdown.shares(model, batch, plain)
        with mock.patch.object(generation._Batch, "is_repeating", return_value=True):
            with_draft = _step_milliseconds(model, prompts, Speculation())
        with mock.patch.object(model, "fuses_layers", False):
            separate = _step_milliseconds(model, prompts)
        yield Step(shape, batch, plain, with_draft, shares, weights, separate)
