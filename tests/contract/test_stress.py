"""Random calls of every op against float64, in random layouts, with guard bytes around all that is written.

On a GPU each runs eagerly, in a graph, and on two streams at once. DECODEOPS_STRESS_DRAWS sets how many calls
are drawn for each op, and DECODEOPS_STRESS_SEED which.
"""

import os
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_map_only

from draws import DRAWS
from oracles import assert_matches, expectations
from support import backends
from support.draw import Draw
from support.guards import Guards
from support.layouts import assert_only_results_written, is_resident
from support.registry import OPS, run
from support.tensors import Copier, assert_same_bits, embedded

SEED = os.environ.get("DECODEOPS_STRESS_SEED", "0")
COUNTS = {"reference": 4, "emulator": 20, "cuda": 120}
GPU_WIDENING = 8


def laid_out(op, args, draw):
    def place(name, tensor):
        if draw.flag() or not tensor.is_contiguous():  # Some makers choose a layout themselves
            return tensor
        if is_resident(op, name) or draw.flag():
            return embedded(tensor)
        return embedded(tensor, aligned=False, inner_step=1 if name == "out" else draw.choice((1, 2)))

    return {
        name: tree_map_only(torch.Tensor, lambda x, name=name: place(name, x), value)
        for name, value in args.items()
    }


def eagerly(call):
    return [call(0)]


def in_a_graph(call):
    graph = torch.cuda.CUDAGraph()
    with side_stream():
        graph.capture_begin()
        try:
            results = call(1)
        finally:
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    return [results]


def on_two_streams(call):
    results = []
    for copy in (2, 3):
        with side_stream():
            torch.cuda._sleep(200_000 if copy == 2 else 0)  # Until the second call is queued too
            results.append(call(copy))
    torch.cuda.synchronize()
    return results


@contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def check(backend, op, args):
    """Returns the number of calls compared."""
    expected = expectations(op, args)
    ways = [eagerly, in_a_graph, on_two_streams] if backend.device == "cuda" else [eagerly]
    copies = [Copier(backend.device)(args) for _ in range(4 if backend.device == "cuda" else 1)]
    guards = Guards()

    def call(copy):
        with guards:
            return run(backend, op, copies[copy])

    first, *others = [Copier("cpu")(results) for way in ways for results in way(call)]
    assert_matches(first, expected)
    for results in others:
        assert_same_bits(results, first)
    guards.assert_untouched()
    for copy in copies:
        assert_only_results_written(op, copy, args)
    return len(copies)


def test_every_op_is_drawn():
    assert sorted(DRAWS) == OPS


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("op", DRAWS)
def test_random_calls(backend, op, record_property):
    calls = 0
    for number in range(int(os.environ.get("DECODEOPS_STRESS_DRAWS", COUNTS[backend.name]))):
        draw = Draw(f"{SEED} {op} {number}", GPU_WIDENING if backend.device == "cuda" else 1)
        args = laid_out(op, DRAWS[op](draw), draw)
        try:
            calls += check(backend, op, args)
        except (AssertionError, RuntimeError) as error:
            if backends.is_beyond_this_gpu(error):
                continue
            layouts = tree_map_only(torch.Tensor, lambda x: f"{x.dtype} {list(x.shape)} {x.stride()}", args)
            raise AssertionError(f"draw {number} of {op}: {layouts}") from error
    record_property("calls", calls)


@backends.on("cuda")
@pytest.mark.parametrize("offset", [-1, 8])
def test_the_guards_catch_a_write_beside_a_result(backend, offset):
    x = torch.ones(1, 16, device=backend.device)
    with Guards() as guards:
        result = backend.silu_and_mul(x)
    guards.assert_untouched()
    result.as_strided((1,), (1,), result.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match="a write"):
        guards.assert_untouched()
