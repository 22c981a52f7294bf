"""Cross-checks with FlashInfer, at FlashInfer-Bench's tolerance. Its LSEs are in base 2."""

import inspect
from contextlib import contextmanager

import pytest
import torch

import decodeops
from cases import BY_NAME
from cases.attention import TRACES
from decodeops.integrations.flashinfer import BatchDecodeWithPagedKVCacheWrapper
from support.decode_wrapper import VARIANTS, Problem
from support.registry import run
from support.tensors import BF16, Copier, Random

pytestmark = pytest.mark.cuda


@pytest.fixture
def flashinfer():
    return pytest.importorskip("flashinfer")


@pytest.mark.parametrize("trace", TRACES)
def test_paged_decode_on_serving_captures(flashinfer, trace):
    args = BY_NAME[f"gqa_paged_decode-{trace}"].args()
    requests, q_heads, head_size = args["q"].shape
    _, page_size, kv_heads, _ = args["k_cache"].shape

    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    last_page_len = torch.ones(requests, dtype=torch.int32, device="cuda")
    table = args["kv_indptr"], args["kv_indices"], last_page_len
    wrapper.plan(*table, q_heads, kv_heads, head_size, page_size, q_data_type=BF16, kv_data_type=BF16)
    caches = args["k_cache"].nan_to_num(), args["v_cache"].nan_to_num()
    theirs = wrapper.run(args["q"], caches, return_lse=True)

    ours = decodeops.gqa_paged_decode(**args, lse_base2=True)
    torch.testing.assert_close(ours, tuple(theirs), rtol=1e-2, atol=1e-2)


def test_merge_state(flashinfer):
    random = Random(device="cuda")
    args = [random.normal(*spec) for spec in [((16, 32, 128), BF16), ((16, 32),)] * 2]
    ours = decodeops.merge_state(*args, lse_base2=True)
    torch.testing.assert_close(ours, tuple(flashinfer.merge_state(*args)), rtol=1e-2, atol=1e-2)


@contextmanager
def skipping_unbuilt_modules(flashinfer):
    try:
        yield
    except flashinfer.jit.core.MissingJITCacheError as error:
        pytest.skip(f"FLASHINFER_DISABLE_JIT is set, and this module is not built: {error.spec.name}")


def both_wrappers(flashinfer, problem, graph=False):
    """Ours and FlashInfer's, made by the same call."""
    workspace = torch.zeros(128 * 2**20, dtype=torch.uint8, device=problem.device)
    options = {"use_tensor_cores": True, "backend": "fa2"}
    return [
        wrapper(workspace, problem.layout, **options | (problem.graph_options() if graph else {}))
        for wrapper in (BatchDecodeWithPagedKVCacheWrapper, flashinfer.BatchDecodeWithPagedKVCacheWrapper)
    ]


def test_the_wrapper_takes_the_same_arguments(flashinfer):
    def defaults(function):
        return [(name, x.default) for name, x in inspect.signature(function).parameters.items()]

    ours, theirs = BatchDecodeWithPagedKVCacheWrapper, flashinfer.BatchDecodeWithPagedKVCacheWrapper
    assert defaults(ours.__init__) == defaults(theirs.__init__)
    assert defaults(ours.run) == defaults(theirs.run)
    # Their `plan` gathers its options, and names those that may come by position in a list.
    assert dict(defaults(ours.plan)) == dict(defaults(theirs._plan_impl))
    positional = flashinfer.decode._BATCH_DECODE_PLAN_LEGACY_POS_ARGS
    assert tuple(inspect.getfullargspec(ours.plan).args[8:]) == positional


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_wrapper_gives_the_same_results(flashinfer, variant):
    problem = Problem("cuda", **VARIANTS[variant])
    with skipping_unbuilt_modules(flashinfer):
        ours, theirs = (problem.run(problem.plan(wrapper)) for wrapper in both_wrappers(flashinfer, problem))
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("variant", ["plain", "page1", "e4m3", "four-tokens"])
def test_the_wrapper_gives_the_same_results_in_a_graph(flashinfer, variant):
    def problem_of(lengths):
        return Problem("cuda", **VARIANTS[variant] | {"lengths": lengths})

    captured, graph = problem_of((4, 4, 4)), torch.cuda.CUDAGraph()
    wrappers = both_wrappers(flashinfer, captured, graph=True)
    with skipping_unbuilt_modules(flashinfer):
        ours, theirs = (captured.run(captured.plan(wrapper)) for wrapper in wrappers)
    with torch.cuda.graph(graph):
        for wrapper, (out, lse) in zip(wrappers, (ours, theirs), strict=True):
            captured.run(wrapper, out=out, lse=lse)
    for lengths in ((500, 16, 33), (4, 70, 129)):
        for wrapper in wrappers:
            problem_of(lengths).plan(wrapper)
        graph.replay()
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", ["trace64", "trace64-heads128"])
def test_mla_paged_decode(flashinfer, name):
    """FlashInfer reads the unused slots of a last page, so they hold 0."""
    args = Copier("cuda")(BY_NAME[f"mla_paged_decode-{name}"].args(table="flat", sm_scale=0.02))
    caches = args["latent_cache"].nan_to_num_(), args["rope_cache"].nan_to_num_()
    requests, heads, _ = args["q"].shape
    lengths = args["kv_indptr"].diff() if args["seq_lens"] is None else args["seq_lens"]

    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(lengths.new_zeros(2**27, dtype=torch.uint8))
    wrapper.plan(
        qo_indptr=torch.arange(requests + 1).to(lengths),
        kv_indptr=args["kv_indptr"],
        kv_indices=args["kv_indices"],
        kv_len_arr=lengths,
        num_heads=heads,
        head_dim_ckv=512,
        head_dim_kpe=64,
        page_size=args["latent_cache"].shape[1],
        causal=False,
        sm_scale=args["sm_scale"],
        q_data_type=BF16,
        kv_data_type=BF16,
        lse_mode="base2",
    )
    theirs = wrapper.run(query=(args["q"], args["q_rope"]), kv_cache=caches, return_lse=True)
    torch.testing.assert_close(
        run(decodeops, "mla_paged_decode", args | {"lse_base2": True}), theirs, atol=1e-2, rtol=1e-2
    )
