"""Contract, point 3: a captured graph stays right, and fast, when the data changes under it."""

from itertools import pairwise

import pytest
import torch

import decodeops
from cases import TYPICAL, attention_inputs
from oracles import assert_matches, expectations
from support.graphs import capture
from support.registry import run
from support.tensors import Copier, Random, assert_same_bits, storage_bytes, tensors_in

pytestmark = pytest.mark.cuda


def best_replay_time(graph):
    """The least of many times, since other tests may be using the GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(30)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events))


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_replay_follows_new_data(case):
    args = Copier("cuda")(case.args())
    graph, results = capture(lambda: run(decodeops, case.op, args))
    for seed in (1, 2):
        fresh = case.args(seed)
        for target, source in zip(tensors_in(args), tensors_in(fresh), strict=True):
            storage_bytes(target).copy_(storage_bytes(source))
        graph.replay()
        assert_matches(results, expectations(case.op, fresh))


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("table", ["dense", "block", "flat"])
def test_a_graph_captured_at_length_1_serves_any_length(table, batch_invariant):
    op = attention_inputs.decode_op(table)
    shape = {"table": table, "heads": (32, 8), "head_size": 128, "batch_invariant": batch_invariant}
    args = attention_inputs.decode(Random(device="cuda"), [32768], **shape)

    def four_calls():
        return [run(decodeops, op, args) for _ in range(4)][-1]

    captured_long, _ = capture(four_calls)
    args["seq_lens"].fill_(1)
    captured_short, results = capture(four_calls)
    for length in (257, 0, 32768):
        args["seq_lens"].fill_(length)
        captured_short.replay()
        assert_matches(results, expectations(op, args))
        assert_same_bits(results, run(decodeops, op, args))
    assert best_replay_time(captured_short) < 1.5 * best_replay_time(captured_long)


def test_graphs_keep_their_scratch_to_themselves():
    def split_ops(batch):
        random = Random(batch, "cuda")
        args = attention_inputs.decode(random, [3000] * batch)
        logits = random.normal((batch, 151936))
        return lambda: (*decodeops.gqa_paged_decode(**args), decodeops.argmax(logits))

    calls = [split_ops(1), split_ops(2)]
    captures = [capture(call) for call in calls]
    split_ops(48)()
    torch.cuda.empty_cache()
    bystanders = [torch.full((2**power,), 7, device="cuda") for power in range(4, 22) for _ in range(2)]
    for graph, _ in captures:
        graph.replay()
    assert torch.cat(bystanders).eq(7).all()
    for call, (_, results) in zip(calls, captures, strict=True):
        assert_same_bits(results, call())
