"""Contract, point 6: the ops take tensors as engines hold them."""

import math
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

from cases import BY_NAME, TYPICAL, attention_inputs, gemv
from oracles import assert_right
from support import backends
from support.layouts import assert_only_results_written, is_resident
from support.registry import run, written
from support.tensors import (
    BF16,
    F32,
    Copier,
    Random,
    assert_same_bits,
    bits,
    embedded,
)

CASES = TYPICAL + [
    BY_NAME[name]
    for name in (
        "gqa_paged_decode-block-int64",
        "flash_decode-bf16-e4m3-everything",
        "gemv-f16-m17",
        "gemv-3d-x",
        "gemv_int4-bf16-m3-g128-zeros",
        "gemv_int4-f32-m17-g96-zeros",
        "gemv_int4-3d-x",
        "fp4_gemv-fp4-stack",
        "fp4_gemv-3d-x",
        "fp4_gemv-fp4-3d-x",
        "dequantize_int4-n33-k544",
        "dequantize_fp4-n33-k544",
        "quantize_fp4-3d-x",
        "rmsnorm-3d-x",
        "fused_add_rmsnorm-3d-x",
        "fused_add_rmsnorm-f32-h111-add-one",
        "silu_and_mul-silu-3d-x",
        "gelu_and_mul-tanh-f16-h300",
        "rope-d80-r20",
        "argmax-3d",
        "build_tree_out-full",
        "build_tree_out-packed",
    )
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def tensor_names(args):
    return [name for name, value in args.items() if isinstance(value, torch.Tensor)]


def assert_same_results(backend, case, change):
    """The results are the usual ones with the arguments changed, and no other byte has been written."""
    args = case.args()
    args = {name: tree_map_only(torch.Tensor, partial(change, name), value) for name, value in args.items()}
    before = Copier("cpu")(args)
    results = run(backend, case.op, args)
    assert_same_bits(results, run(backend, case.op, case.args()))
    if not written(case.op):
        assert all(result.is_contiguous() for result in results)
    assert_only_results_written(case.op, args, before)


@each_case
def test_outer_strides_and_offsets(backend, case):
    assert_same_results(backend, case, lambda name, tensor: embedded(tensor))


@each_case
@pytest.mark.parametrize("inner_step", [1, 2])
def test_misaligned_and_gapped_rows(backend, case, inner_step):
    def change(name, tensor):
        if is_resident(case.op, name):
            return tensor
        return embedded(tensor, aligned=False, inner_step=1 if name == "out" else inner_step)

    assert_same_results(backend, case, change)


@backends.on("reference")
@each_case
def test_cpu_tensors_need_no_alignment(backend, case):
    """A weight from `from_pretrained` lies wherever its file has it."""
    assert_same_results(backend, case, lambda name, tensor: embedded(tensor, aligned=name == "buffers"))


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_either_index_width(backend, case):
    other = {torch.int32: torch.int64, torch.int64: torch.int32}
    args = case.args()
    expected = run(backend, case.op, case.args())
    for flipped in tensor_names(args):
        if args[flipped].dtype in other and flipped not in ("weight", "bitmask", *written(case.op)):
            changed = case.args() | {flipped: args[flipped].to(other[args[flipped].dtype])}
            assert_same_bits(run(backend, case.op, changed), expected)
    assert_right(backend, case.op, args)


@each_case
def test_broadcast_inputs(backend, case):
    args = case.args()
    kept = [*written(case.op), "q_indptr", "kv_indptr", "slots", "dst_slots", "seq_lens"]
    kept += ["kv_indices"] if "slots" in args else []  # They must agree
    for name in tensor_names(args):
        if name not in kept:
            first = args[name][:1]
            if first.is_floating_point():
                first = first.float().nan_to_num(nan=1).to(first.dtype)
            args[name] = first.expand_as(args[name])
    assert_right(backend, case.op, args)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_inference_mode_and_parameters(backend, case):
    expected = run(backend, case.op, case.args())
    with torch.inference_mode():
        assert_same_bits(run(backend, case.op, case.args()), expected)
    args = Copier(backend.device)(case.args())
    for name in tensor_names(args):
        if args[name].dtype in (BF16, F32) and name not in written(case.op):
            args[name] = torch.nn.Parameter(args[name])
    with torch.no_grad():
        assert_same_bits(Copier("cpu")(run(backend, case.op, args)), expected)


def append_and_attend(ops, qkv, k_cache, v_cache, slots, seq_lens):
    q, k, v = qkv.unflatten(1, (8, 64)).split([4, 2, 2], dim=1)
    ops.append_kv(k_cache, v_cache, k, v, slots)
    return ops.flash_decode(q, k_cache, v_cache, seq_lens)


def test_slices_of_a_fused_qkv_buffer(backend):
    random = Random()
    qkv, k_cache, v_cache = (
        random.normal(shape, BF16) for shape in [(3, 512), (3, 20, 2, 64), (3, 20, 2, 64)]
    )
    seq_lens = torch.tensor([20, 1, 7])
    args = qkv, k_cache, v_cache, torch.arange(3) * 20 + seq_lens - 1, seq_lens

    after = _, k_after, v_after, _, _ = Copier("cpu")(args)
    q, k, v = (part.contiguous() for part in qkv.view(3, 8, 64).split([4, 2, 2], dim=1))
    k_after[range(3), seq_lens - 1], v_after[range(3), seq_lens - 1] = k, v
    expected = backend.flash_decode(q, k_after, v_after, seq_lens)

    def step(*args):
        return append_and_attend(backend.ops, *args)

    compiled = (
        [] if backend.name == "emulator" else [torch.compile(step, fullgraph=True, backend="aot_eager")]
    )
    for function in (step, *compiled):
        copies = Copier("cpu")(args)
        assert_same_bits((backend.call(function, *copies), copies), (expected, after))


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("head_size", [7, 128, 1032])
@pytest.mark.parametrize("lse_head_major", [False, True])
def test_merging_in_place(backend, side, head_size, lse_head_major):
    args = attention_inputs.two_states(Random(), batch=9, head_size=head_size, lse_head_major=lse_head_major)
    expected = backend.merge_state(**args)
    target = args[f"v_{side}"], args[f"s_{side}"]
    backend.merge_state_out(*target, **args)
    assert_same_bits(target, expected)


def test_attention_may_overwrite_its_queries(backend):
    args = attention_inputs.decode(Random(), [900, 5, 0])
    expected, _ = backend.gqa_paged_decode(**args)
    backend.gqa_paged_decode_out(args["q"], None, **args)
    assert_same_bits(args["q"], expected)


@pytest.mark.parametrize("packed", [False, True], ids=["uint8", "float4"])
def test_the_batch_may_be_the_last_dimension_in_name_only(backend, packed):
    """GPU MODE's nvfp4_gemv: [N, K/2, L] with L outermost in memory, and x the first of 128 rows."""
    storage = gemv.FP4 if packed else torch.uint8
    args = gemv.fp4(Random(), n=128, k=256, matrices=2, batch=128, dtype=gemv.FP4, packed_dtype=storage)
    a, sfa, b, sfb = (args[name].permute(1, 2, 0) for name in ("weight", "weight_scales", "x", "x_scales"))
    views = {"weight": a, "weight_scales": sfa, "x": b[:1], "x_scales": sfb[:1]}
    assert_right(backend, "fp4_gemv", {name: view.permute(2, 0, 1) for name, view in views.items()})


@backends.on_kernels
def test_pages_past_32_bit_offsets(backend, vast_memory):
    shape = (262145, 16, 8, 128)
    cache = vast_memory.view(BF16)[: math.prod(shape)].view(shape)
    pages = torch.tensor([[65536], [131072], [262144]], dtype=torch.int32)
    q, values = torch.zeros(3, 8, 128, dtype=BF16), Random().normal((3, 8, 128), BF16)
    pages, q, values, lengths = Copier(backend.device)((pages, q, values, torch.tensor([1, 1, 1])))

    backend.append_kv(cache[:, :8], cache[:, 8:], q, values, pages[:, 0] * 8)
    assert_same_bits(cache[pages[:, 0].long(), 8], values)
    out, _ = backend.gqa_paged_decode(q, cache[:, :8], cache[:, 8:], None, pages, seq_lens=lengths)
    assert_same_bits(out, values)


@backends.on_kernels
def test_any_stride_may_pass_32_bit_offsets(backend, vast_memory):
    """Spreads each outer dimension of each tensor, in turn, over 8 GiB."""
    for case in CASES:
        original = Copier(backend.device)(case.args())
        expected = run(backend, case.op, Copier(backend.device)(original))
        for name in tensor_names(original):
            tensor = original[name]
            for dim in (dim for dim in range(tensor.dim() - 1) if tensor.shape[dim] > 1):
                strides = list(torch.empty(tensor.shape, device="meta").stride())
                strides[dim] = (2**29 // (tensor.shape[dim] - 1) + 1) * 16 // tensor.element_size()
                spread = vast_memory.view(tensor.dtype).as_strided(tensor.shape, strides)
                bits(spread).copy_(bits(tensor))
                args = Copier(backend.device)(original) | {name: spread}
                assert_same_bits(run(backend, case.op, args), expected, f"in {case}, {name}, dimension {dim}")
