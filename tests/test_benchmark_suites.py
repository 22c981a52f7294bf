"""The benchmark's cases, its method and its command, as far as they can be checked without a GPU."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmark import __main__ as command
from benchmark import jobs, provenance, runner, timing
from benchmark.cases import FAMILIES, experts
from benchmark.cases.attention import Attention
from benchmark.cases.gated_delta import DeltaStep
from benchmark.cases.gemv import Unquantized
from benchmark.cases.indexer import Indexer
from benchmark.cases.latent import LatentAttention
from benchmark.cases.linear import Layer
from benchmark.cases.sparse_latent import SparseLatent
from benchmark.contenders import CONTENDERS, Call
from benchmark.jobs import Job
from benchmark.results import OURS, Measurement

SUITES = {suite.name: suite for family in FAMILIES.values() for suite in family.suites}
TINY_EXPERTS = experts.Model(experts=8, top_k=2, hidden=256, intermediate=128)


def named(suite, name):
    return next(case for case in SUITES[suite].cases if case.name == name)


@pytest.fixture
def eager(monkeypatch):
    """Stands in for CUDA graphs: a capture runs its calls on the CPU, and a replay takes 1 ms."""
    launches = []
    small_kernel = lambda: launches.append("small kernel")  # noqa: E731
    pool = lambda: (small_kernel, SimpleNamespace(pool=lambda: None))  # noqa: E731
    pool.cache_clear = lambda: None
    monkeypatch.setattr(timing, "_small_kernel_and_pool", pool)
    monkeypatch.setattr(timing, "capture", lambda launch, pool: (None, launch()))
    monkeypatch.setattr(timing, "replay_microseconds", lambda graph: 1000)
    monkeypatch.setattr(timing, "_scratch_bytes", lambda call: 0)
    monkeypatch.setattr(timing, "_standing_in", lambda calls: torch.no_grad())
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1)
    monkeypatch.setattr(timing, "REPLAY_MICROSECONDS", 1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(jobs, "DEVICE", "cpu")
    return launches


def measure_ours(case):
    return jobs.measure(Job(OURS, case), jobs.Stopwatch())


def shrunk(case):
    if isinstance(case, Layer):
        matrices = [dataclasses.replace(matrix, n=256, k=384, m=3) for matrix in case.matrices[:2]]
        return dataclasses.replace(case, matrices=tuple(matrices))
    if isinstance(case, Attention):
        return dataclasses.replace(
            case, lengths=(70, 70) if case.page_size is None else (70, 33), host_time=False
        )
    if isinstance(case, SparseLatent):
        return dataclasses.replace(case, batch=1, heads=2)
    if isinstance(case, Indexer):
        return dataclasses.replace(case, batch=2, length=2560, columns=4096)
    if isinstance(case, DeltaStep):
        return dataclasses.replace(case, batch=2, key_heads=1, heads=2)
    return dataclasses.replace(case, model=TINY_EXPERTS, tokens=3)


def test_results_can_be_stored_under_the_names():
    assert len(SUITES) == sum(len(family.suites) for family in FAMILIES.values())
    for suite in SUITES.values():
        names = {case.name for case in suite.cases}
        assert len(names) == len(suite.cases), suite.name
        assert suite.contenders[0] == OURS and set(suite.contenders) <= CONTENDERS.keys()
        if suite.variant_of:
            assert names <= {case.name for case in SUITES[suite.variant_of].cases}


@pytest.mark.parametrize(
    "name",
    [
        suite.name
        for family in ("linear", "attention", "latent", "experts", "gated-delta", "sparse-latent")
        for suite in FAMILIES[family].suites
        if not suite.name.startswith(("attention-chunks", "merge"))
    ],
)
def test_our_call_agrees_with_the_reference(eager, name):
    measurement = measure_ours(shrunk(SUITES[name].cases[-1]))
    assert measurement.ok, measurement
    assert measurement.error < 0.01


def test_a_chunk_is_timed(eager):
    measurement = measure_ours(Attention(lengths=(256,), q_len=256, q_heads=2, kv_heads=1))
    assert measurement.ok, measurement


def layer_of_two(launches, second=torch.matmul):
    case = Layer(matrices=(Unquantized(n=8, k=16, m=1), Unquantized(n=4, k=16, m=1)))

    def part(matrix, multiply):
        def run(weight, x):
            launches.append((len(weight), weight.data_ptr()))
            return multiply(x, weight.T)

        inputs = matrix.make_inputs(torch.Generator().manual_seed(0))
        return timing.Part(matrix, Call(run, (inputs.weights.weight, inputs.x)), matrix.reference(inputs))

    return timing.measure_in_turn(case, list(map(part, case.parts, (torch.matmul, second))))


def test_matrices_take_turns_on_fresh_copies_with_a_small_kernel_after_each(eager, monkeypatch):
    bytes_per_turn = 2 * 16 * (8 + 1 + 4 + 1)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 3 * bytes_per_turn + 1)
    measurement = layer_of_two(eager)
    assert eager[1::2] == ["small kernel"] * 8
    assert [rows for rows, _ in eager[::2]] == [8, 4] * 4
    assert len({address for _, address in eager[::2]}) == 8
    assert measurement.microseconds == 1000 / 4


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_one_wrong_matrix_leaves_a_layer_without_a_time(eager, factor):
    measurement = layer_of_two(eager, lambda x, weight: factor * x @ weight)
    assert (measurement.status, measurement.microseconds) == ("wrong", None)


def test_the_fastest_right_setting_counts_and_the_untimed_ones_are_named():
    settings = {
        "fused": Measurement("not built"),
        "slow": Measurement("ok", "slow", 9),
        "careless": Measurement("wrong"),
        "quick": Measurement("ok", "quick", 5),
    }
    assert jobs.fastest(settings) == Measurement(
        "ok", "quick", 5, untimed="fused: not built; careless: wrong"
    )


def test_bounds():
    weights = 6144 * 4096 + 4096 * 4096 + 28672 * 4096 + 4096 * 14336
    one_row = named("int4", "Llama-3.1-8B, 1 row")
    assert one_row.bound_microseconds == pytest.approx(weights * (1 / 2 + 2 / 128) / 4.7e6, rel=0.002)
    for suite, tflops in ("int4", 800), ("fp8-block", 1600):
        many_rows = named(suite, "Llama-3.1-8B, 2048 rows")
        assert many_rows.bound_microseconds == pytest.approx(2 * 2048 * weights / tflops / 1e6)
    assert LatentAttention(lengths=(3,), q_len=2, q_heads=1).flops == 2 * (2 + 3) * (576 + 512)
    assert SUITES["transfer-to-host"].cases[0].bound_microseconds is None


def test_each_turn_of_an_expert_layer_reads_other_experts_in_the_same_pattern():
    case = named("experts-int4", "DeepSeek-V3/8, 16 tokens, skewed")
    counts = [turn.unique(return_counts=True)[1].sort().values for turn in case.turns]
    assert len(counts) > 1 and all(torch.equal(each, counts[0]) for each in counts)
    assert len(case.turns.unique()) == len(counts) * len(counts[0])
    assert torch.equal(case.turns[0], case.choices.int())
    assert case.bytes_moved < named("experts-int4", "DeepSeek-V3/8, 16 tokens").bytes_moved


def test_no_two_processes_compile_for_the_same_weights():
    shares = [
        share
        for share in runner.compilations({"": FAMILIES["linear"]}, 5)
        if share[0].contender == "deepgemm"
    ]
    shapes = [shape for share in shares for shape in {(job.case.n, job.case.k) for job in share}]
    assert len(shares) == 5
    assert len(shapes) == len(set(shapes)) == 16


def test_each_of_marlins_formats_compiles_in_a_process_of_its_own():
    shares = [
        share for share in runner.compilations({"": FAMILIES["experts"]}, 5) if share[0].contender == "marlin"
    ]
    assert [[job.case.kind for job in share] for share in shares] == [["int4"], ["nvfp4"], ["mxfp4"]]


def test_settings_are_stored_but_keys_are_not(monkeypatch):
    for name in "VLLM_USE_DEEP_GEMM", "VLLM_API_KEY", "EDITOR":
        monkeypatch.setenv(name, "1")
    assert {"VLLM_USE_DEEP_GEMM", "VLLM_API_KEY", "EDITOR"} & provenance.environment().keys() == {
        "VLLM_USE_DEEP_GEMM"
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["liner"], "no family is called 'liner'"), (["latent", "--suites", "int4"], "nothing matches 'int4'")],
)
def test_a_mistyped_name_is_refused(monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
    with pytest.raises(SystemExit, match=message):
        command.main()
