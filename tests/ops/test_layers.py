"""decoder_layers: its bound, hard inputs, refusals, and that its blocks never wait for each other in vain."""

import contextlib
import math
import os
import subprocess
import sys

import pytest
import torch

import decodeops
from cases import BY_NAME
from cases.layers import SIDES, layers
from oracles import assert_right, expectations
from support import backends
from support.graphs import capture
from support.refusals import assert_refused
from support.registry import run
from support.tensors import BF16, F16, F32, Copier, Random, assert_same_bits

OP = "decoder_layers"


def swapped(tensors, first, second):
    tensors = list(tensors)
    tensors[first], tensors[second] = tensors[second], tensors[first]
    return tensors


FAULTS = {
    "a dropped key": lambda args: {"window": 8},
    "a position too far": lambda args: {"positions": args["positions"] + 1},
    "the wrong norm": lambda args: {"norms": swapped(args["norms"], 0, 1)},
    "the wrong head norm": lambda args: {"head_norms": swapped(args["head_norms"], 0, 1)},
    "a lost bias": lambda args: {"biases": [None, *args["biases"][1:]]},
    "lost zero points": lambda args: {"zeros": [*args["zeros"][:-1], None]},
    "a large epsilon": lambda args: {"norm_eps": 0.1},
    "an expert too few": lambda args: {"top_k": 2},
    "shares that do not add up": lambda args: {"renormalize": False},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_bound_catches(fault):
    mixture = {"experts": 16, "top_k": 3, "renormalize": True, "inner": 64}
    args = layers(
        Random(), [9] * 4, 1, dtype=F16, kinds=("int4-zeros",), bias=True, head_norms=True, **mixture
    )
    expected = expectations(OP, args)[0]
    with pytest.raises(AssertionError, match="elements are wrong"):
        expected.check(run(decodeops, OP, args | FAULTS[fault](args))[0])


def test_the_cases_with_experts_have_tokens_that_are_judged():
    for case in BY_NAME.values():
        if case.op == OP and "top_k" in case.parameters and not case.large:
            assert expectations(OP, case.args())[0].slack.isfinite().any(), case


@pytest.mark.parametrize("value", [math.nan, math.inf], ids=str)
@pytest.mark.parametrize("mixture", [{}, {"experts": 16, "top_k": 2, "inner": 64}], ids=["dense", "experts"])
def test_a_token_that_is_not_finite_passes_the_exchanges_alone(backend, value, mixture):
    """Its NaN has every bit set, as a chunk has that is yet to come."""
    args = layers(Random(), [700, 5, 30], dtype=F16, **mixture)
    clean = run(backend, OP, Copier("cpu")(args))[0]
    args["x"][0, :8] = value
    if math.isnan(value):
        args["x"].view(torch.int16)[0] = -1
    out = run(backend, OP, args)[0]
    assert out[0].isnan().all()
    assert_same_bits(out[1:], clean[1:])


def test_fp16_takes_a_stream_that_overflows_under_a_norms_weight(backend):
    args = layers(Random(), count=1, dtype=F16)
    args["x"][:, 3] = 30000
    for norm in args["norms"]:
        norm[3] = 4
    assert assert_right(backend, OP, args)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("kv_indices", (0, 1), -1),
        ("kv_indices", (0, 20), 2**30),
        ("seq_lens", 0, 2**30),
        ("seq_lens", 0, -1),
        ("positions", 0, 700),
        ("positions", 0, -1),
    ],
)
def test_a_bad_index_spoils_its_own_token(backend, name, place, value):
    args = layers(Random(), [700, 5], 1, dtype=F16)
    args[name][place] = value
    out = assert_right(backend, OP, args)[0]
    assert out.isnan().all(dim=1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("q_indptr", "spoiled"), [([0, 2, 2], []), ([0, 2, 5], [2, 3])], ids=["unowned", "past-x"]
)
def test_tokens_outside_every_request(backend, q_indptr, spoiled):
    args = layers(Random(), [40, 5], 1, dtype=F16, q_lens=[2, 2]) | {"q_indptr": torch.tensor(q_indptr)}
    assert assert_right(backend, OP, args)[0].isnan().any(dim=1).nonzero().flatten().tolist() == spoiled


@backends.on_kernels
def test_one_call_gives_the_bits_of_a_call_for_each_layer(backend):
    args = layers(Random(), [70], 5, inner=128, heads=(2, 1))
    expected = run(backend, OP, Copier("cpu")(args))
    for index in range(5):
        own = {
            name: value[len(value) // 5 * index : len(value) // 5 * (index + 1)]
            for name, value in args.items()
            if isinstance(value, list)
        }
        backend.decoder_layers(**args | own)
    assert_same_bits([args["x"], args["k_caches"], args["v_caches"]], expected)


def replaced(position, change):
    return lambda tensors: [*tensors[:position], change(tensors[position]), *tensors[position + 1 :]]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "v_caches",
            lambda caches: caches[1:],
            "v_caches must be a list of 1 for each of the 2 layers, got 1",
        ),
        ("weights", lambda weights: weights[:7], "weights must be a list of 4 for each"),
        ("zeros", lambda _: [None], "zeros must be empty, or a list of 4"),
        ("scales", lambda _: [], "scales[0] must be given when weights[0] is int32"),
        ("scales", replaced(5, lambda scales: scales[1:]), "scales[5] must be of shape"),
        ("norms", replaced(3, lambda norm: norm.to(F32)), "norms[3] must be"),
        (
            "weights",
            replaced(4, lambda weight: weight[:, :8]),
            "weights[4] must be of K = 128 inputs, got 64",
        ),
        ("weights", replaced(1, lambda weight: weight.to(F16)), "weights[1] must be bfloat16"),
        ("k_caches", replaced(1, lambda cache: cache[0]), "k_caches[1] must be"),
        ("alphas", replaced(2, lambda _: torch.ones(3)), "alphas[2] must be broadcastable"),
        ("top_k", lambda _: 2, "weights must be a list of 5 for each"),
    ],
)
def test_refusals(backend, name, change, message):
    args = layers(Random())
    assert_refused(backend, OP, args | {name: change(args.get(name))}, message)


def test_projections_that_do_not_fit_are_refused(backend):
    args = layers(Random(), kinds=("16",))
    for position, message in [
        (0, "of (q_heads + 2 * 2) * 64 rows"),
        (1, "of 128 rows"),
        (2, "of a multiple of 16 rows"),
    ]:
        weights = replaced(position, lambda weight: weight[8:])(args["weights"])
        assert_refused(backend, OP, args | {"weights": weights}, f"weights[{position}] must be {message}")


class Repeater:
    """A graph of the same step, again and again, which counts the results that differ from the first."""

    STEPS = 100

    def __init__(self, seed, args=None):
        args = args or layers(Random(seed, "cuda"), [900, 33], 6, hidden=512, inner=1024, heads=(8, 2))
        first = args["x"].clone()
        expected = run(decodeops, OP, args)[0].clone()
        self.wrong = torch.zeros((), dtype=torch.int64, device="cuda")

        def steps():
            for _ in range(self.STEPS):
                args["x"].copy_(first)
                self.wrong += run(decodeops, OP, args)[0].ne(expected).any()

        self.graph, _ = capture(steps)
        self.tensors = args, first, expected  # The graph does not keep them

    def run(self, steps):
        for _ in range(steps // self.STEPS):
            self.graph.replay()


@pytest.mark.cuda
def test_100000_steps_give_one_result():
    repeater = Repeater(0)
    repeater.run(100_000)
    assert repeater.wrong.item() == 0


@pytest.mark.cuda
def test_a_ring_that_refills_at_once_gives_one_result():
    """The layers share weights that fit L2, and the polls of 8 tokens hold up the reads of shared memory."""
    args = layers(Random(0, "cuda"), [40] * 8, 6, hidden=2048, inner=8192, heads=(8, 2), kinds=("int4",))
    repeater = Repeater(0, args | {name: args[name][:4] * 6 for name in SIDES})
    repeater.run(3000)
    assert repeater.wrong.item() == 0


@pytest.mark.cuda
def test_two_streams_beside_kernels_that_fill_the_gpu():
    repeaters, streams = [Repeater(seed) for seed in range(2)], [torch.cuda.Stream() for _ in range(2)]
    ballast = torch.ones(4096, 4096, dtype=BF16, device="cuda")
    torch.cuda.synchronize()
    for _ in range(10):
        for repeater, stream in zip(repeaters, streams, strict=True):
            with torch.cuda.stream(stream):
                repeater.run(Repeater.STEPS)
            for _ in range(20):
                torch.mm(ballast, ballast).relu_()
    torch.cuda.synchronize()
    assert [repeater.wrong.item() for repeater in repeaters] == [0, 0]


PROCESS = """
import sys
from test_layers import Repeater

repeater = Repeater(sys.argv[1])
print("ready", flush=True)
input()
repeater.run(5000)
sys.exit(repeater.wrong.item() > 0)
"""


@pytest.mark.cuda
def test_two_processes_at_once():
    paths = [str(backends.ROOT / "tests"), os.path.dirname(__file__), *sys.path]
    options = {
        "env": os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        "text": True,
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
    }
    with (
        subprocess.Popen([sys.executable, "-c", PROCESS, "1"], **options) as first,
        subprocess.Popen([sys.executable, "-c", PROCESS, "2"], **options) as second,
    ):
        assert [each.stdout.readline() for each in (first, second)] == ["ready\n"] * 2
        for each in (first, second):
            print(file=each.stdin, flush=True)
        assert [each.wait(timeout=120) for each in (first, second)] == [0, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_part_of_the_gpu_takes_the_separate_kernels(is_captured):
    args = layers(Random(device="cuda"), [900, 33], dtype=F16)
    expected, graph = expectations(OP, args), torch.cuda.CUDAGraph()
    part = torch.cuda.green_contexts.GreenContext.create(32, torch.cuda.current_device())
    stream = part.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        with torch.cuda.graph(graph, stream=stream) if is_captured else contextlib.nullcontext():
            results = run(decodeops, OP, args)
        if is_captured:
            graph.replay()
    stream.synchronize()
    for result, expectation in zip(results, expected, strict=True):
        expectation.check(result)


@pytest.mark.cuda
def test_a_graph_captured_at_one_length_serves_any():
    args = layers(Random(device="cuda"), [9000], dtype=F16)
    first = args["x"].clone()
    graph, results = capture(lambda: run(decodeops, OP, args))
    for length in (1, 257, 9000):
        args["x"].copy_(first), args["seq_lens"].fill_(length), args["positions"].fill_(length - 1)
        args["slots"].copy_(args["kv_indices"][:, (length - 1) // 16] * 16 + (length - 1) % 16)
        expected = expectations(OP, args)
        graph.replay()
        for result, expectation in zip(results, expected, strict=True):
            expectation.check(result)
