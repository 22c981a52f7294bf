"""The class with FlashInfer's `plan` and `run`. test_flashinfer.py compares it with FlashInfer itself."""

import pytest
import torch

from decodeops.integrations import flashinfer
from support import backends
from support.decode_wrapper import OUR_VARIANTS, Problem
from support.tensors import BF16, E4M3, F16, F32, assert_same_bits, embedded, poisoned


def wrapper_for(problem, **options):
    workspace = torch.empty(0, device=problem.device)
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, **{"kv_layout": problem.layout} | options)


def planned(problem, **options):
    return problem.plan(wrapper_for(problem, **options))


@pytest.mark.parametrize("variant", OUR_VARIANTS)
def test_results(backend, variant, monkeypatch):
    monkeypatch.setattr(flashinfer, "gqa_paged_decode_out", backend.ops.gqa_paged_decode_out)
    problem = Problem(backend.device, **OUR_VARIANTS[variant])
    problem.check(problem.run(planned(problem)))


@backends.on_public_ops
@pytest.mark.parametrize("variant", ["plain", "sm_scale", "e4m3", "window", "soft-cap", "alibi"])
def test_forward_takes_the_options_in_the_place_of_the_plans(backend, variant):
    problem = Problem(backend.device, **OUR_VARIANTS[variant])
    wrapper, options = wrapper_for(problem), problem.plan_options | problem.run_options
    dtypes = {"q_data_type": options.pop("q_data_type"), "data_type": options.pop("kv_data_type")}
    wrapper.begin_forward(*problem.table, *problem.sizes, sm_scale=3.0, window_left=1, **dtypes)
    problem.check(results := wrapper.forward_return_lse(problem.q, problem.cache, **options))
    assert_same_bits(wrapper.forward(problem.q, problem.cache, **options), results[0])
    wrapper.end_forward()
    assert_same_bits(problem.run(wrapper), results)


@backends.on_public_ops
def test_results_go_where_the_caller_says(backend):
    problem = Problem(backend.device)
    wrapper = planned(problem)
    expected = wrapper.run_return_lse(problem.q, problem.cache)
    assert_same_bits(wrapper.run(problem.q, problem.cache), expected[0])
    for return_lse in (False, True):
        out, lse = (embedded(poisoned(x.shape, x.dtype, x.device)) for x in expected)
        returned = problem.run(wrapper, out=out, lse=lse, return_lse=return_lse)
        assert (returned[0] is out and returned[1] is lse) if return_lse else returned is out
        assert_same_bits((out, lse), expected)


@backends.on_public_ops
def test_scales_may_be_tensors_on_either_side(backend):
    problem = Problem(backend.device, **OUR_VARIANTS["e4m3"])
    for device, shape in ((backend.device, ()), (backend.device, (1,)), ("cpu", ())):
        scales = {name: torch.full(shape, x, device=device) for name, x in problem.run_options.items()}
        problem.check(problem.run(planned(problem), **scales))


@backends.on_public_ops
@pytest.mark.parametrize("graph", [False, True])
def test_the_table_may_be_int64_on_the_host(backend, graph):
    problem = Problem(backend.device)
    problem.table = [part.cpu().long() for part in problem.table]
    problem.check(problem.run(planned(problem, **problem.graph_options() if graph else {})))


def test_arguments_that_restate_the_plan_or_ask_for_nothing():
    problem = Problem("cpu", dtype=F16)
    wrapper = wrapper_for(problem, use_tensor_cores=True, backend="fa2", jit_kwargs={})
    wrapper.plan(*problem.table, *problem.sizes)  # fp16 is the default
    expected = problem.run(wrapper)
    problem.check(expected)
    wrapper.plan(*problem.table, *problem.sizes, "NONE", -1, 0.0, None, None, "float16", "half")
    assert_same_bits(problem.run(wrapper), expected)
    problem.plan(wrapper, seq_lens=torch.tensor(problem.lengths), is_causal=False, has_sinks=False)
    restated = {"window_left": -1, "q_len_per_req": 1, "k_scale": 1.0, "v_scale": 1.0, "enable_pdl": False}
    assert_same_bits(problem.run(wrapper, **restated), expected)


@pytest.mark.parametrize(
    ("construct", "plan", "invariant"),
    [
        ({}, {}, False),
        ({}, {"fixed_split_size": -1}, False),
        ({}, {"fixed_split_size": 8}, True),
        ({}, {"disable_split_kv": True}, True),
        ({"batch_invariant": True}, {}, True),
    ],
)
def test_each_way_to_ask_for_batch_invariance(construct, plan, invariant, monkeypatch):
    options = {}
    monkeypatch.setattr(flashinfer, "gqa_paged_decode_out", lambda *args, **kwargs: options.update(kwargs))
    problem = Problem("cpu", plan=plan)
    problem.run(planned(problem, **construct))
    assert options["batch_invariant"] is invariant


def test_a_last_page_that_overflows_spoils_only_its_request():
    problem = Problem("cpu")
    problem.table[2][1] = 17
    out, _ = problem.run(planned(problem))
    assert out.isnan().flatten(1).all(dim=1).tolist() == [False, True, False, False]


def test_plans_for_a_graph_fill_the_callers_buffers_and_keep_every_address(monkeypatch):
    """What a replay would read is what the first `run` passed to the op."""
    options = {"plan": {"pos_encoding_mode": "ALIBI", "q_len_per_req": 2}}
    first, second = (
        Problem("cpu", lengths=(2, 2, 2), **options),
        Problem("cpu", lengths=(70, 2, 33), **options),
    )
    buffers = first.graph_options()
    wrapper, calls = planned(first, **buffers), []
    monkeypatch.setattr(
        flashinfer, "gqa_paged_decode_out", lambda *args, **kwargs: calls.append((args, kwargs))
    )
    first.run(wrapper, return_lse=False)
    first.run(second.plan(wrapper), return_lse=False)

    for name, part in zip(("indptr", "indices", "last_page_len"), second.table, strict=True):
        assert torch.equal(buffers[f"paged_kv_{name}_buffer"][: len(part)], part)
    (old_args, old_options), (new_args, new_options) = calls
    assert old_args[5] is new_args[5] is buffers["paged_kv_indptr_buffer"]
    assert old_args[6] is new_args[6] is buffers["paged_kv_indices_buffer"]
    assert all(old_options[name] is new_options[name] for name in ("seq_lens", "q_indptr", "alibi_slopes"))
    assert old_options["seq_lens"].tolist() == [70, 2, 33]


@backends.on_public_ops
def test_a_plan_may_be_given_the_buffers_themselves(backend):
    problem = Problem(backend.device)
    options = problem.graph_options()
    wrapper = wrapper_for(problem, **options)
    buffers = list(options.values())[1:]
    problem.table = [x[: len(part)].copy_(part) for x, part in zip(buffers, problem.table, strict=True)]
    problem.check(problem.run(problem.plan(wrapper)))


@pytest.mark.cuda
@pytest.mark.parametrize("variant", ["plain", "e4m3", "window-four-tokens", "alibi-three-tokens"])
def test_a_captured_run_follows_each_plan(variant):
    def problem_of(lengths):
        return Problem("cuda", **OUR_VARIANTS[variant] | {"lengths": lengths})

    captured = problem_of((4, 4, 4))
    wrapper, graph = planned(captured, **captured.graph_options()), torch.cuda.CUDAGraph()
    captured.run(wrapper)
    with torch.cuda.graph(graph):
        results = captured.run(wrapper)
    for lengths in ((500, 16, 33), (4, 0, 129)):
        problem = problem_of(lengths)  # With the same queries and cache
        problem.plan(wrapper)
        graph.replay()
        problem.check(results)


SOME_TENSOR = torch.zeros(8)
UNSUPPORTED = [
    ("construct", {"backend": "trtllm-gen"}),
    ("construct", {"jit_args": ["variant"]}),
    ("construct", {"jit_kwargs": {"use_sliding_window": True}}),
    ("plan", {"pos_encoding_mode": "ROPE_LLAMA"}),
    ("plan", {"window_right": 3}),
    ("plan", {"block_tables": SOME_TENSOR}),
    ("plan", {"use_token_head_sf": True}),
    ("plan", {"v_sf_swizzled": True}),
    ("plan", {"is_causal": False, "q_len_per_req": 2}),
    ("plan", {"logits_soft_cap": 30.0, "pos_encoding_mode": "ALIBI"}),
    ("plan", {"q_data_type": E4M3}),
    ("plan", {"q_data_type": "bf16"}),
    ("plan", {"kv_data_type": torch.uint8}),
    ("plan", {"kv_data_type": F16}),
    ("plan", {"kv_data_type": E4M3, "q_data_type": F32}),
    ("plan", {"o_data_type": F32}),
    ("run", {"skip_softmax_threshold_scale_factor": 10.0}),
    ("run", {"kv_cache_sf": SOME_TENSOR}),
]
INVALID = [
    ("construct", {"kv_layout": "NDH"}),
    ("construct", {"use_cuda_graph": True}),
    ("plan", {"q_len_per_req": 0}),
    ("plan", {"seq_lens": torch.tensor([1, 16, 17, 299])}),
    ("run", {"window_left": 4}),
    ("run", {"q_len_per_req": 2}),
    ("run", {"k_scale": torch.ones(2)}),
    ("run", {"v_scale": torch.ones(128)}),
]


@pytest.mark.parametrize(
    ("error", "call", "options"),
    [
        pytest.param(error, call, options, id=f"{error.__name__}-{'-'.join(options)}")
        for error, refusals in ((NotImplementedError, UNSUPPORTED), (ValueError, INVALID))
        for call, options in refusals
    ],
)
def test_options_are_refused_by_name(error, call, options):
    problem = Problem("cpu")
    wrapper = planned(problem)
    calls = {"construct": lambda _, **x: wrapper_for(problem, **x), "plan": problem.plan, "run": problem.run}
    with pytest.raises(error, match=next(iter(options))):
        calls[call](wrapper, **options)


def test_a_run_must_fit_its_plan():
    problem = Problem("cpu")
    q, cache, wrapper = problem.q, problem.cache, wrapper_for(problem)
    with pytest.raises(RuntimeError, match=r"plan\(\) must be called"):
        problem.run(wrapper)
    problem.plan(wrapper)
    for message, arguments in {
        "q's shape": (q[1:], cache),
        "q's dtype": (q.half(), cache),
        "page size": (q, cache.transpose(2, 3)),
        "cache's dtype": (q, cache.to(E4M3)),
        r"a pair, or \[pages, 2": (q, cache.transpose(0, 1)),
    }.items():
        with pytest.raises(ValueError, match=message):
            wrapper.run(*arguments)
    with pytest.raises(RuntimeError, match="out must be"):
        problem.run(wrapper, out=torch.empty(1, dtype=BF16))
    with pytest.raises(NotImplementedError, match="positional"):
        wrapper.run(q, cache, SOME_TENSOR)
    with pytest.raises(ValueError, match="sinks"):
        problem.run(problem.plan(wrapper, has_sinks=True))
    with pytest.raises(NotImplementedError, match="sinks"):
        problem.run(problem.plan(wrapper, pos_encoding_mode="ALIBI"), sinks=SOME_TENSOR)


def test_a_refused_plan_leaves_the_last_one_in_force():
    problem, other = Problem("cpu"), Problem("cpu", lengths=(9, 9, 9, 9))
    wrapper = planned(problem, **problem.graph_options())
    indptr, indices, last_page_len = other.table
    for message, table in {
        "indptr must have one entry more": (indptr[1:], indices, last_page_len),
        "indices must be an int32 or int64 vector": (indptr, indices.float(), last_page_len),
        "the buffers' 4 requests": (indptr[1:], indices, last_page_len[1:]),
        "indices must fit": (indptr, indices.repeat(11), last_page_len),
    }.items():
        with pytest.raises(ValueError, match=message):
            wrapper.plan(*table, *other.sizes)
    with pytest.raises(ValueError, match="q_len_per_req must be 1"):
        other.plan(wrapper, q_len_per_req=2)
    problem.check(problem.run(wrapper))
