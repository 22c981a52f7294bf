"""Contract, point 7: bad arguments raise an error that names them, the same one on every back end."""

import math

import pytest
import torch
from torch.utils._pytree import tree_map_only

import decodeops
from cases import TYPICAL
from oracles import assert_right
from support import backends
from support.layouts import is_resident
from support.refusals import assert_refused, broadcast, gapped, misaligned, refusal
from support.registry import schema, written
from support.tensors import Copier, tensors_in

each_op = pytest.mark.parametrize("case", TYPICAL, ids=str)

# Dimensions whose size no other argument has to match.
FREE_DIMENSIONS = {
    ("gqa_paged_decode", "kv_indices"): {0},
    ("mla_paged_decode", "kv_indices"): {0},
    ("merge_states", "v"): {3},
    ("gated_delta_decode", "conv_state"): {2},
    ("append_latent", "cache"): {0, 1},
    ("sparse_mla_decode", "cache"): {0, 1},
    ("sparse_mla_decode", "slots"): {1},
    ("indexer_logits", "cache"): {0},
    **{(op, name): {1} for op in ("indexer_logits", "topk_indices") for name in ("logits", "block_table")},
    ("gemv", "x"): {0},
    ("gemv_int4", "x"): {0},
    ("quantize_fp4", "x"): {0},
    ("rmsnorm", "x"): {0},
    ("silu_and_mul", "x"): {0, 1},
    ("gelu_and_mul", "x"): {0, 1},
    ("rope", "q"): {1},
    ("rope", "k"): {1},
    ("rope", "cos_sin"): {0},
    ("rope_append_kv", "q"): {1},
    ("rope_append_kv", "cos_sin"): {0},
    ("rope_paged_decode", "cos_sin"): {0},
    ("rope_paged_decode", "kv_indices"): {0},
    ("decoder_layers", "cos_sin"): {0},
    ("decoder_layers", "kv_indices"): {0},
    **{("vertical_slash_indices", name): {2} for name in ("verticals", "slashes")},
    **{("sparse_attention", name): {3} for name in ("block_offset", "column_index")},
    ("sparse_attention", "q"): {0},
    ("argmax", "logits"): {0, 1},
    ("sample", "logits"): {1},
    ("renorm_probs", "probs"): {1},
    **{("apply_token_bitmask", name): {0, 1} for name in ("logits", "bitmask", "indices")},
    ("find_candidate_draft", "history"): {1},
    ("build_tree", "parent_list"): {1},
    ("build_tree", "selected_index"): {1},
    ("verify_tree_sampling", "target_probs"): {2},
    ("all_reduce", "x"): {0, 1},
    ("segment_packbits", "x"): {0},
    ("segment_packbits", "out"): {0},
    ("moe_route", "logits"): {0},
    ("moe_align", "expert_ids"): {0, 1},
    ("moe_permute", "x"): {0, 1},
    ("moe_permute", "pairs"): {0},
    ("moe_combine", "y"): {0},
    ("quantize_fp8", "x"): {0, 1},
    ("quantize_int8", "x"): {0, 1},
}


# Options whose large values all have a meaning.
UNBOUNDED = {"window", "group_size", "full_mask_size"}
BAD_OPTIONS = {
    "int": [-(2**40), -2, 2**32 + 1],  # The last would be a good one if only its low word were read
    "float": [math.nan, math.inf, -math.inf, 1e300],
    "str": ["", "nonsense"],
    "ScalarType": [torch.float64, torch.int32],
}


@pytest.fixture(autouse=True)
def a_good_call_follows(request, case):
    yield
    if request.node.get_closest_marker("cuda"):
        assert_right(backends.load("cuda"), case.op, case.args())


def tensors(args):
    return [(name, value) for name, value in args.items() if isinstance(value, torch.Tensor)]


@each_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.int16], ids=str)
def test_each_tensor_in_a_wrong_dtype(backend, case, dtype):
    args = case.args()
    for name, tensor in tensors(args):
        message = assert_refused(
            backend, case.op, args | {name: torch.zeros(tensor.shape, dtype=dtype)}, name
        )
        assert str(dtype).removeprefix("torch.") in message


@each_op
def test_each_tensor_in_a_wrong_rank(backend, case):
    args = case.args()
    for name, tensor in tensors(args):
        wrong = tensor.flatten()[0] if name in ("x", "logits") else tensor[None, None]
        assert_refused(backend, case.op, args | {name: wrong}, name)


@each_op
def test_each_dimension_of_a_wrong_size(backend, case):
    args = case.args()
    for name, tensor in tensors(args):
        for dim in set(range(tensor.dim())) - FREE_DIMENSIONS.get(
            (case.op.removesuffix("_out"), name), set()
        ):
            shape = [size + 16 * (index == dim) for index, size in enumerate(tensor.shape)]
            assert_refused(backend, case.op, args | {name: tensor.new_zeros(shape)})


@each_op
def test_each_option_out_of_range(backend, case):
    args = case.args()
    for option in schema(case.op).arguments:
        kind = str(option.real_type).removeprefix("Optional[").removesuffix("]").replace("SymInt", "int")
        for value in BAD_OPTIONS.get(kind, []):
            if not (option.name in UNBOUNDED and value > 0):
                assert_refused(backend, case.op, args | {option.name: value}, option.name)


@each_op
def test_each_cache_or_weight_with_gaps(backend, case):
    args = case.args()
    for name, value in args.items():
        if tensors_in(value) and is_resident(case.op, name):
            spoiled = tree_map_only(torch.Tensor, gapped, value)
            assert "laid out" in assert_refused(backend, case.op, args | {name: spoiled}, name)


@backends.on_kernels
@each_op
def test_each_cache_or_weight_misaligned(backend, case):
    args = case.args()
    for name, value in args.items():
        if tensors_in(value) and is_resident(case.op, name):
            message = refusal(backend, case.op, args | {name: tree_map_only(torch.Tensor, misaligned, value)})
            assert message.startswith(f"{case.op}: {name}")
            assert "bytes past alignment" in message


@each_op
def test_each_written_tensor_expanded(backend, case):
    args = case.args()
    for name in written(case.op):
        expanded = tree_map_only(torch.Tensor, broadcast, args[name])
        assert "overlap" in assert_refused(backend, case.op, args | {name: expanded}, name)


@pytest.mark.cuda
@pytest.mark.parametrize("case", [case for case in TYPICAL if len(tensors(case.args())) > 1], ids=str)
def test_each_tensor_on_a_wrong_device(case):
    args = case.args()
    on_gpu = Copier("cuda")(args)
    for name, tensor in tensors(args):
        message = refusal(decodeops, case.op, on_gpu | {name: tensor})
        assert "cpu" in message
        assert "cuda" in message
