"""Where a step's time goes.

With dependent launch a kernel starts early and waits for the one before, so the durations that a profiler
gives overlap. Here a kind of op costs what the step saves when it is left out.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import decodeops
from benchmark import bound, timing
from benchmark.step.results import Share
from benchmark.step.workload import MEAN_CONTEXT
from decodeops.models import Decoder, DecoderBlock, decoder
from decodeops.models.cache import Placement


class _Part(NamedTuple):
    """The step runs it by calling `function` of each of `owners`."""

    name: str
    owners: Sequence[Any]
    function: str
    bytes_read: int = 0


def _parts(model: Decoder, batch: int) -> list[_Part]:
    def weight_bytes(layer: nn.Module) -> int:
        return sum(each.nbytes for each in layer.state_dict().values())

    def block_bytes(block: DecoderBlock) -> int:
        read = weight_bytes(block) + 2 * batch * MEAN_CONTEXT * block.k_cache[0, 0].nbytes
        if mixture := block.config.mixture_of(block.index):
            # Of the experts, as many as even routing would choose
            unused = (1 - mixture.top_k / mixture.experts) ** batch
            read -= round(unused * (weight_bytes(block.experts.gate_up) + weight_bytes(block.experts.down)))
        return read

    return [
        _Part("Blocks", [decoder], "run_blocks", sum(map(block_bytes, model.blocks))),
        _Part("Head", [model.head], "forward", weight_bytes(model.head)),
        _Part("Argmax", [decodeops], "argmax"),
    ]


@contextmanager
def _left_out(part: _Part) -> Iterator[None]:
    """Only the part's first call runs. The later ones return its result, so the values stay realistic."""
    real = getattr(part.owners[0], part.function)
    results: list[Any] = []

    def stand_in(*arguments: Any, **options: Any) -> Any:
        if not results:
            results.append(real(*arguments, **options))
        return results[0]

    with ExitStack() as patches:
        for owner in part.owners:
            patches.enter_context(mock.patch.object(owner, part.function, stand_in))
        yield


def pass_milliseconds(model: Decoder, batch: int, context: int = MEAN_CONTEXT) -> float:
    """From token ids to the next ones, replayed from a graph, over whatever the cache holds."""
    tokens = torch.arange(batch, device=model.device)
    at = Placement.span(range(batch), context - 1, 1, model.max_length, model.device)

    def step() -> None:
        decodeops.argmax(model.head(model.step(tokens, at)))

    step()  # Makes the one real call of a part that is left out
    graph, _ = timing.capture(step)
    return timing.replay_microseconds(graph) / 1000


def shares(model: Decoder, batch: int, step_milliseconds: float) -> list[Share]:
    """They add up to the step."""
    whole, parts = pass_milliseconds(model, batch), []
    for part in _parts(model, batch):
        with _left_out(part):
            saved = whole - pass_milliseconds(model, batch)
        parts.append(Share(part.name, saved, bound.microseconds(part.bytes_read) / 1000))
    return [
        *parts,
        Share("Not attributed", whole - sum(share.milliseconds for share in parts)),
        Share("Bookkeeping and the host", step_milliseconds - whole),
    ]
