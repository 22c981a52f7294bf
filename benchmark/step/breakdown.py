"""Where a step's time goes.

With dependent launch a kernel starts early and waits for the one before, so the durations that a profiler
gives overlap. Here a kind of op costs what the step saves when it is left out.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch import nn

import decodeops
from benchmark.case import Case
from benchmark.step.results import Breakdown, Share, Step
from benchmark.step.workload import MEAN_CONTEXT
from decodeops.models import Decoder, decoder
from decodeops.models.cache import Placement

REPLAYS = 20
LARGEST_READ = 2**32  # The floor kernel has 32-bit offsets. At this size, its time is in proportion


class _Part(NamedTuple):
    """The step runs it by calling `function` of each of `owners`."""

    name: str
    owners: Sequence[Any]
    function: str
    bytes_read: int = 0


def _parts(model: Decoder, batch: int) -> list[_Part]:
    def product(name: str, layers: Sequence[nn.Module]) -> _Part:
        return _Part(name, layers, "forward", sum(x.nbytes for layer in layers for x in layer.buffers()))

    blocks = model.blocks
    token_bytes = sum(block.k_cache[0, 0].nbytes + block.v_cache[0, 0].nbytes for block in blocks)
    return [
        product("Norm, q, k and v", [block.qkv for block in blocks]),
        _Part("RoPE and cache write", [decodeops], "rope_append_kv"),
        _Part("Attention", [decoder], "attend", batch * MEAN_CONTEXT * token_bytes),
        product("Output projection and residual", [block.out for block in blocks]),
        product("Norm, gate, up and SiLU", [block.gate_up for block in blocks]),
        product("Down and residual", [block.down for block in blocks]),
        product("Head", [model.head]),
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


def _median_milliseconds(launch: Callable[[], Any]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        launch()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def _graph_milliseconds(model: Decoder, batch: int) -> float:
    """One pass at the mean context, over what the last generation left in the cache."""
    tokens = torch.arange(batch, device=model.device)
    at = Placement.span(range(batch), MEAN_CONTEXT - 1, 1, model.max_length, model.device)

    def step() -> None:
        decodeops.argmax(model.head(model.step(tokens, at)))

    step()  # Makes the one real call of a part that is left out
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return _median_milliseconds(graph.replay)


def floor_milliseconds(size: int) -> float:
    from benchmark.contenders import floor  # Needs Triton, which comes only with a CUDA build of torch

    read_size = min(size, LARGEST_READ)
    calls = floor.read(cast(Case, SimpleNamespace(bytes_moved=read_size)), None)
    return min(_median_milliseconds(partial(call.run, *call.arguments)) for call in calls) * size / read_size


def measure(model: Decoder, step: Step) -> Breakdown:
    whole, shares = _graph_milliseconds(model, step.batch), []
    for part in _parts(model, step.batch):
        with _left_out(part):
            shares.append(Share(part.name, whole - _graph_milliseconds(model, step.batch), part.bytes_read))
    shares.append(Share("Not attributed", whole - sum(share.milliseconds for share in shares)))
    shares.append(Share("Bookkeeping and the host", step.milliseconds - whole))
    floor = floor_milliseconds(sum(share.bytes_read for share in shares))
    return Breakdown(step.shape, step.batch, floor, shares)
