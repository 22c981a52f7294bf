"""Contract, point 4: the ops are good neighbours to other streams, other kernels, and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import decodeops
from cases import BY_NAME, EMPTY, TYPICAL, attention_inputs, gemv
from oracles import assert_matches, expectations
from support import backends
from support.memory import bytes_allocated, heap_bytes
from support.registry import run
from support.tensors import BF16, Copier, Random, assert_same_bits, embedded, storage_bytes, tensors_in

SPLIT = [BY_NAME["gqa_paged_decode-block-one-long"], BY_NAME["argmax-f32-one-long-row"]]
OTHER_KERNELS = [
    BY_NAME[name]
    for name in (
        "gemv-bf16-m35",
        "gemv_int4-bf16-m1-g128-zeros",
        "gemv_int4-f32-m17-g96-zeros",
        "fp4_gemv-bf16-m1",
        "fp4_gemv-fp4-stack",
        "dequantize_int4-n33-k544",
        "sample-cluster",
        "build_tree_out-full",
        "verify_tree_sampling-v30001",
    )
]
CONSTANT = [BY_NAME[f"{op}-constant-weights"] for op in gemv.MAKERS]


@pytest.mark.cuda
@pytest.mark.parametrize("case", SPLIT, ids=str)
def test_two_streams_beside_a_kernel_that_fills_the_gpu(case):
    rounds, calls_per_round = 50, 100
    inputs = [Copier("cuda")(case.args(seed)) for seed in range(2)]
    expected = [run(decodeops, case.op, args)[0] for args in inputs]
    ballast = torch.ones(4096, 4096, dtype=BF16, device="cuda")
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()

    verdicts = []
    for _ in range(rounds):
        outputs = [[] for _ in streams]
        for call in range(calls_per_round):
            if call % 10 == 0:
                torch.mm(ballast, ballast)
            for stream, args, kept in zip(streams, inputs, outputs, strict=True):
                with torch.cuda.stream(stream):
                    kept.append(run(decodeops, case.op, args)[0])
        for stream, kept, right in zip(streams, outputs, expected, strict=True):
            with torch.cuda.stream(stream):
                verdicts.append(torch.stack(kept).eq(right).all())
    torch.cuda.synchronize()
    assert torch.stack(verdicts).all()


@pytest.mark.cuda
@pytest.mark.parametrize("case", [*TYPICAL, *SPLIT, *OTHER_KERNELS, *CONSTANT], ids=str)
def test_each_argument_may_be_written_by_a_kernel_that_released_us_early(case):
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    from support.late_write import late_copy

    original = Copier("cuda")(case.args())
    expected = run(decodeops, case.op, Copier("cuda")(original))
    promised = {"weight", "scales", "zeros", "weight_scales"} if original.get("constant_weights") else set()
    for name in original.keys() - promised:
        for i, tensor in enumerate(tensors_in(original[name])):
            args = Copier("cuda")(original)
            late_copy(storage_bytes(tensors_in(args[name])[i]).fill_(0xFF), storage_bytes(tensor))
            assert_same_bits(run(decodeops, case.op, args), expected, f"with a late {name}")


@pytest.mark.cuda
@pytest.mark.parametrize("case", [*TYPICAL, *OTHER_KERNELS], ids=str)
def test_an_op_may_be_a_threads_first_use_of_cuda(case):
    args = [Copier("cuda")(case.args()) for _ in range(3)]
    expected = run(decodeops, case.op, args[0])
    run(decodeops, case.op, args[1])  # Leaves blocks in torch's cache, so that the thread calls no cudaMalloc
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(run, decodeops, case.op, args[2]).result(), expected)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_ops_run_on_their_tensors_device(case):
    results = run(decodeops, case.op, Copier("cuda:1")(case.args()))
    assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results} == {1}
    assert_matches(results, expectations(case.op, case.args()))


@pytest.mark.cuda
@pytest.mark.parametrize("case", [*TYPICAL, *SPLIT], ids=str)
def test_no_device_memory_outlives_a_call(case):
    args = Copier("cuda")(case.args())
    before = torch.cuda.memory_allocated()
    run(decodeops, case.op, args)
    assert torch.cuda.memory_allocated() <= before


@backends.on_kernels
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("table", ["dense", "block", "flat"])
def test_scratch_does_not_grow_with_the_context(backend, table, batch_invariant):
    """The caches are strided, so a copy of one would show as well."""

    def scratch(length):
        shape = {"table": table, "heads": (2, 1), "layout": "interleaved", "batch_invariant": batch_invariant}
        args = attention_inputs.decode(Random(device=backend.device), [length, 9], **shape)
        return bytes_allocated(backend.device, lambda: run(backend, attention_inputs.decode_op(table), args))

    # Under batch_invariant, a request too short to use all its splits takes less.
    short, long = (2**16, 2**20) if backend.name == "cuda" else (2**13, 2**14)
    assert 0 < scratch(long) <= scratch(short)


@backends.on_kernels
@pytest.mark.parametrize("tokens", [8, 32, 48, 96])
def test_scratch_does_not_grow_with_the_context_where_blocks_take_more_rows(backend, tokens):
    def scratch(length):
        q = torch.zeros(tokens, 4, 128, dtype=torch.bfloat16, device=backend.device)
        cache = q.new_zeros(1, length, 1, 128)
        indptr = torch.tensor([0, tokens], device=backend.device)
        options = {"q_indptr": indptr, "max_q_len": tokens}
        return bytes_allocated(
            backend.device, lambda: backend.flash_decode(q, cache, cache, indptr[1:], **options)
        )

    assert 0 < scratch(2**16) <= scratch(2**10)


@backends.on_kernels
@pytest.mark.parametrize(("op", "make"), gemv.MAKERS.items(), ids=gemv.MAKERS)
def test_strided_weights_are_not_copied(backend, op, make):
    args = make(Random(device=backend.device), n=256, k=2048)
    args["weight"] = embedded(args["weight"])
    assert bytes_allocated(backend.device, lambda: run(backend, op, args)) < args["weight"].nbytes / 2


@backends.on_kernels
def test_host_memory_stays_flat(backend):
    """A million calls through the binding, where emulated kernels would be too slow, or 100,000 launches."""
    cases, calls = (TYPICAL, 100_000) if backend.name == "cuda" else (EMPTY, 1_000_000)
    ops = [(getattr(backend.ops, case.op), Copier(backend.device)(case.args())) for case in cases]

    def growth(rounds):
        before = heap_bytes()
        for _ in range(rounds):
            for op, args in ops:
                op(**args)
        return heap_bytes() - before

    # A leak shows in every quarter, unlike a cache that fills or a queue that deepens.
    rounds = calls // len(ops) // 4
    assert min(growth(rounds) for _ in range(4)) < 8 * rounds
