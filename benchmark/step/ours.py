"""Our decode step on random weights, with a bf16 output head."""

import copy
import dataclasses
import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import decodeops
from benchmark.step import breakdown, workload
from benchmark.step.results import Step
from decodeops.models import (
    Decoder,
    Generation,
    ModelConfig,
    Sampling,
    Speculation,
    generation,
    layout,
    persistent,
)
from decodeops.models.projections import Quantizer

DEVICE = "cuda"
MAX_LENGTH = 512
SETUP_TOKENS = 2  # A generation does not time its prefill and its first step
QUANTIZERS: dict[str, str | Quantizer | None] = {
    "int4": partial(decodeops.formats.quantize_int4, group_size=workload.GROUP_SIZE),
    "fp8": "fp8",
    "bf16": None,
}


def _random_model(shape: str, weights: str, batch: int, max_length: int) -> Decoder:
    """The blocks have the same values, but each has its own copy, so none is served by the L2 cache."""

    def random(name: str, size: tuple[int, ...]) -> Tensor:
        values = torch.empty(size, dtype=torch.bfloat16, device=DEVICE)
        return values.fill_(1) if "norm" in name else values.normal_(std=0.02)

    torch.manual_seed(0)
    config = ModelConfig.from_json(workload.ALL_SHAPES[shape] | {"max_position_embeddings": max_length})
    shapes = layout.block_shapes(config, layout.block_prefix(0))
    tensors = {name: random(name, size) for name, size in shapes.items()}
    tensors[layout.FINAL_NORM] = random(layout.FINAL_NORM, (config.hidden_size,))
    for name in [layout.EMBEDDING] + [f"{layout.HEAD}.weight"] * (not config.tied_embeddings):
        tensors[name] = random(name, (config.vocab_size, config.hidden_size))
    model = Decoder(dataclasses.replace(config, layers=1), batch, max_length, device=DEVICE)
    model.load_weights(tensors, quantize=QUANTIZERS[weights])
    first = model.blocks[0]
    first.k_cache.normal_(), first.v_cache.normal_()
    model.blocks += [copy.deepcopy(first) for _ in range(config.layers - 1)]
    return model


def _step_milliseconds(model: Decoder, prompts: list[list[int]], **options: Any) -> float:
    """By the host's clock, so reading the tokens back is included."""
    run = Generation(model, prompts, SETUP_TOKENS + workload.TIMED_STEPS, **options)
    for _ in run:
        pass
    return 1000 * run.seconds / run.steps


def _separately(model: Decoder) -> AbstractContextManager[Any]:
    return mock.patch.object(model, "fuses_layers", False)


def _step(model: Decoder, shape: str, weights: str, batch: int) -> Step:
    prompts = workload.random_prompts(shape, [workload.FIRST_CONTEXT - SETUP_TOKENS] * batch)
    time = partial(_step_milliseconds, model, prompts)
    plain = statistics.median(time() for _ in range(workload.REPEATS))
    shares = breakdown.shares(model, batch, plain)
    with mock.patch.object(generation._Batch, "repeats", return_value=torch.zeros(1)):
        step = Step(shape, batch, plain, time(speculation=Speculation()), shares, weights)
    if batch <= persistent.MOST_TOKENS:
        with _separately(model):
            step.separate_milliseconds = time()
        # Sampled from random weights, a text does not repeat itself.
        step.unmatched_cost = (
            time(sampling=Sampling(), speculation=Speculation()) / time(sampling=Sampling()) - 1
        )
    return step


def steps(shape: str, weights: str, batches: Sequence[int]) -> list[Step]:
    model = _random_model(shape, weights, max(batches), MAX_LENGTH)
    found = [_step(model, shape, weights, batch) for batch in batches]
    del model
    if fused := [step for step in found if step.separate_milliseconds]:
        model = _random_model(shape, weights, max(step.batch for step in fused), workload.LONG_CONTEXT)
        for step in fused:
            time = partial(breakdown.pass_milliseconds, model, step.batch, workload.LONG_CONTEXT)
            step.long_milliseconds = time()
            with _separately(model):
                step.long_separate_milliseconds = time()
    return found
