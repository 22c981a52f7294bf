"""Our decode step on random weights: INT4 with a bf16 output head."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import decodeops
from benchmark.step import breakdown, workload
from benchmark.step.results import Record, Started, Step
from decodeops.models import Decoder, Generation, ModelConfig, Speculation, layout

DEVICE = "cuda"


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
    model = Decoder(config, batch, workload.MAX_LENGTH, device=DEVICE)
    quantize = partial(decodeops.formats.quantize_int4, group_size=workload.GROUP_SIZE)
    model.load_weights(tensors, quantize=quantize)
    return model


def _step_milliseconds(model: Decoder, prompts: list[list[int]], speculation: Speculation | None) -> float:
    """By the host's clock, so reading the tokens back is included."""
    generation = Generation(model, prompts, workload.NEW_TOKENS, speculation=speculation)
    for _ in generation:
        pass
    return 1000 * generation.seconds / generation.steps


def run(shape: str, batches: Sequence[int]) -> Iterator[Record]:
    torch.manual_seed(0)
    model = _random_model(ModelConfig.from_json(workload.SHAPES[shape]), max(batches))
    torch.cuda.empty_cache()
    setup = {
        "reserved_bytes": torch.cuda.memory_reserved(),
        "tensor_bytes": sum(tensor.nbytes for tensor in model.buffers()),
    }
    prompts = {batch: workload.random_prompts(shape, batch) for batch in batches}
    for batch in batches:
        list(Generation(model, prompts[batch], workload.UNTIMED_TOKENS + 1))
    breakdown.floor_milliseconds(breakdown.LARGEST_READ)  # Compiles its kernels
    yield Started("decodeops", decodeops.__version__, torch.cuda.get_device_name(), setup)

    steps = []
    for batch in batches:
        times = [_step_milliseconds(model, prompts[batch], None) for _ in range(workload.REPEATS)]
        steps.append(Step(shape, batch, "decodeops", statistics.median(times)))
        yield steps[-1]
    for step in steps:
        yield breakdown.measure(model, step)
    for batch in batches:
        milliseconds = _step_milliseconds(model, prompts[batch], Speculation())
        yield Step(shape, batch, "decodeops", milliseconds, with_draft=True)
