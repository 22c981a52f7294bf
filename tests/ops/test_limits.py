"""Arguments that only some ops refuse. contract/test_refusals.py has those that all do."""

import math

import pytest
import torch

from cases import BY_NAME
from support.refusals import assert_refused, broadcast, changed, gapped, to, zeros
from support.registry import run
from support.tensors import BF16, E4M3, E5M2, F16, F32, Copier, assert_same_bits


def head_size(size):
    return dict.fromkeys(("q", "k", "v"), lambda tensor: tensor.new_zeros(*tensor.shape[:-1], size))


DENSE, PAGED = "flash_decode-no-seq-lens", "gqa_paged_decode-block-page16"
SEVERAL, INT4, FP4 = "gqa_paged_decode-typical", "gemv_int4-bf16-m1-g128", "fp4_gemv-bf16-m1"
PLAIN = "gemv-bf16-m1"
FUSED_NORM, ROPE, ROPE_APPEND = "fused_add_rmsnorm-typical", "rope-typical", "rope_append_kv-typical"

# A case, the argument to blame, and changes: values, or functions of the case's own.
REFUSALS = {
    "7-heads-over-2": (DENSE, "q", {"q": zeros(2, 7, 64)}),
    "head-size-0": (DENSE, "q", head_size(0)),
    "head-size-12": (DENSE, "q", head_size(12)),
    "head-size-520": (DENSE, "q", head_size(520)),
    "e5m2-q": (DENSE, "q", dict.fromkeys("qkv", to(E5M2))),
    "16-bit-cache-under-fp8": (DENSE, "k", {"q": to(E4M3)}),
    "e5m2-cache-under-fp8": (DENSE, "k", {"q": to(E4M3), "k": to(E5M2), "v": to(E5M2)}),
    "three-starts": (DENSE, "seq_starts", {"seq_starts": torch.arange(3)}),
    "f16-cache-under-bf16": (DENSE, "k", {"k": to(F16), "v": to(F16)}),
    "fp8-cache-under-f32": (DENSE, "k", {"q": to(F32), "k": to(E4M3), "v": to(E4M3)}),
    "two-fp8-kinds": (DENSE, "v", {"k": to(E4M3), "v": to(E5M2)}),
    "gapped-v": (DENSE, "v", {"v": gapped}),
    "nan-scale": (DENSE, "sm_scale", {"sm_scale": math.nan}),
    "window-0": (DENSE, "window", {"window": 0}),
    "window-minus-1": (DENSE, "window", {"window": -1}),
    "soft-cap-0": (DENSE, "soft_cap", {"soft_cap": 0.0}),
    "soft-cap-negative": (DENSE, "soft_cap", {"soft_cap": -1.0}),
    "soft-cap-above-1e30": (DENSE, "soft_cap", {"soft_cap": 2e30}),
    "soft-cap-infinite": (DENSE, "soft_cap", {"soft_cap": math.inf}),
    "max-q-len-alone": (DENSE, "max_q_len", {"max_q_len": 2}),
    "tree-mask-alone": (DENSE, "tree_mask", {"tree_mask": torch.ones(2, 1, dtype=torch.bool)}),
    "max-q-len-0": (SEVERAL, "max_q_len", {"max_q_len": 0, "tree_mask": None}),
    "tree-of-129": (SEVERAL, "max_q_len", {"max_q_len": 129, "tree_mask": zeros(7, 129)}),
    "empty-q-indptr": (SEVERAL, "q_indptr", {"q_indptr": zeros(0)}),
    "too-many-requests": (SEVERAL, "q_indptr", {"q_indptr": zeros(65538)}),
    "pages-without-lengths": (SEVERAL, "seq_lens", {"seq_lens": None}),
    "block-table-without-lengths": ("gqa_paged_decode-block-page1", "seq_lens", {"seq_lens": None}),
    "flat-table-without-indptr": (SEVERAL, "kv_indices", {"kv_indptr": None}),
    "short-block-table": (PAGED, "kv_indices", {"kv_indices": lambda table: table[1:]}),
    "gapped-out": ("flash_decode_out-typical", "out", {"out": gapped}),
    "broadcast-out": ("gqa_paged_decode_out-typical", "out", {"out": broadcast}),
    "broadcast-lse": ("merge_state_out-typical", "lse", {"lse": broadcast}),
    "16-bit-lse": ("merge_state-typical", "s_a", {"s_a": to(BF16)}),
    "two-value-dtypes": ("merge_state-typical", "v_b", {"v_b": to(F16)}),
    "lse-in-the-other-layout": ("merge_state-typical", "s_a", {"lse_head_major": True}),
    "2^31-rows-to-merge": ("merge_states-typical", "v", {"v": torch.zeros(1).expand(2**30, 1, 2, 1)}),
    "broadcast-cache": ("append_kv-typical", "k_cache", {"k_cache": broadcast}),
    "f32-weight": (PLAIN, "weight", {"weight": to(F32), "x": to(F32)}),
    "f16-x-under-bf16": (PLAIN, "x", {"x": to(F16)}),
    "k-of-12": (PLAIN, "weight", {"weight": zeros(40, 12), "x": zeros(1, 12)}),
    "fp8-logits": (PLAIN, "out_dtype", {"out_dtype": E4M3}),
    "k-of-40": (INT4, "weight", {"weight": zeros(40, 5), "scales": zeros(40, 1), "x": zeros(1, 40)}),
    "k-of-0": (INT4, "weight", {"weight": zeros(40, 0), "scales": zeros(40, 0), "x": zeros(1, 0)}),
    "groups-of-16": (INT4, "scales", {"scales": zeros(40, 32)}),
    "uneven-groups": (INT4, "scales", {"scales": zeros(40, 5)}),
    "group-size-48": (INT4, "group_size", {"group_size": 48}),
    "group-size-minus-1": (INT4, "group_size", {"group_size": -1}),
    "group-size-against-scales": (INT4, "scales", {"group_size": 64}),
    "unsigned-zeros": (INT4, "zeros", {"zeros": torch.zeros(40, 4, dtype=torch.uint8)}),
    "transposed-weight": (FP4, "weight", {"weight": lambda weight: weight.T.contiguous().T}),
    "scales-as-bytes": (FP4, "weight_scales", {"weight_scales": lambda scales: scales.view(torch.uint8)}),
    "scales-for-a-float-x": (FP4, "x_scales", {"x_scales": torch.zeros(1, 32, dtype=E4M3)}),
    "fp4-x-without-scales": ("fp4_gemv-fp4-m1", "x_scales", {"x_scales": None}),
    "16-bit-alpha": (FP4, "alpha", {"alpha": torch.ones(1, dtype=BF16)}),
    "integer-output": (FP4, "out_dtype", {"out_dtype": torch.int32}),
    "odd-gated-rows": ("gemv-fused-only-norm-m1", "weight", {"gated": True}),
    "residual-of-the-ungated-shape": ("gemv_int4-fused-typical", "residual", {"residual": zeros(4, 40)}),
    "bf16-residual-of-an-f32-result": ("gemv-fused-typical", "residual", {"out_dtype": F32}),
    "negative-norm-eps": ("gemv-fused-typical", "norm_eps", {"norm_eps": -1.0}),
    "unknown-activation": (PLAIN, "activation", {"activation": "relu"}),
    "swiglu-oai-without-a-gate": (PLAIN, "gated", {"activation": "swiglu_oai"}),
    "limit-without-a-gate": (PLAIN, "gate_limit", {"gate_limit": 7.0}),
    "layout-without-a-gate": (PLAIN, "gate_layout", {"gate_layout": "interleaved"}),
    "negative-gate-limit": ("gemv-fused-typical", "gate_limit", {"gate_limit": -1.0}),
    "gated-stack": ("fp4_gemv-stack-bias", "gated", {"gated": True}),
    "residual-of-a-stack": (
        "fp4_gemv-stack-bias",
        "residual",
        {"residual": torch.zeros(3, 2, 40, dtype=BF16)},
    ),
    "norm-of-an-fp4-x": ("fp4_gemv-fp4-m1", "norm_weight", {"norm_weight": torch.ones(1152)}),
    "int4-to-integers": ("dequantize_int4-typical", "out_dtype", {"out_dtype": torch.int8}),
    "fp4-to-fp8": ("dequantize_fp4-typical", "out_dtype", {"out_dtype": E4M3}),
    "quantising-k-of-0": ("quantize_fp4-typical", "x", {"x": zeros(6, 0)}),
    "16-bit-global-scale": ("quantize_fp4-typical", "global_scale", {"global_scale": to(BF16)}),
    "norm-of-nothing": ("rmsnorm-typical", "x", {"x": zeros(4, 0), "weight": zeros(0)}),
    "negative-eps": ("rmsnorm-typical", "eps", {"eps": -1e-6}),
    "nan-eps": (FUSED_NORM, "eps", {"eps": math.nan}),
    "f32-residual-under-bf16": (FUSED_NORM, "residual", {"residual": to(F32)}),
    "broadcast-residual": (FUSED_NORM, "residual", {"residual": broadcast}),
    "broadcast-norm-result": (FUSED_NORM, "x", {"x": broadcast}),
    "odd-gates": ("silu_and_mul-typical", "x", {"x": zeros(4, 17)}),
    "no-gates": ("gelu_and_mul-typical", "x", {"x": zeros(4, 0)}),
    "odd-rotary-width": (ROPE, "cos_sin", {"cos_sin": zeros(50, 31)}),
    "rotary-width-0": (ROPE, "cos_sin", {"cos_sin": zeros(50, 0)}),
    "f16-k-under-bf16": (ROPE, "k", {"k": to(F16)}),
    "broadcast-rotated-k": (ROPE, "k", {"k": broadcast}),
    "broadcast-rotated-q": (ROPE_APPEND, "q", {"q": broadcast}),
    "infinite-eps": (ROPE_APPEND, "norm_eps", {"norm_eps": math.inf}),
    "ngram-0": ("find_candidate_draft-typical", "ngram", {"ngram": 0}),
    "max-draft-minus-1": ("find_candidate_draft-typical", "max_draft", {"max_draft": -1}),
    "no-vocabulary": ("sample-typical", "logits", {"logits": zeros(4, 0)}),
    "vast-vocabulary": ("renorm_probs-typical", "probs", {"probs": torch.zeros(1).expand(4, 2**24 + 1)}),
    "fractional-top-k": ("sample-typical", "top_k", {"top_k": to(F32)}),
    "mask-of-other-rows": (
        "apply_token_bitmask-typical",
        "bitmask",
        {"bitmask": zeros(5, 32), "indices": None},
    ),
    "mask-of-64-bit-words": ("apply_token_bitmask-typical", "bitmask", {"bitmask": to(torch.int64)}),
    "broadcast-masked-logits": ("apply_token_bitmask-typical", "logits", {"logits": broadcast}),
    "top_k-0": ("build_tree-typical", "top_k", {"top_k": 0}),
    "513-nodes": ("build_tree-typical", "selected_index", {"selected_index": zeros(4, 512)}),
    "short-full-mask": ("build_tree-typical", "full_mask_size", {"full_mask_size": 255}),
    "packed-full-mask": ("build_tree-full", "full_mask_size", {"packed": True}),
    "mask-of-another-layout": ("build_tree_out-typical", "tree_mask", {"packed": True}),
    "32-bit-links": ("build_tree_out-typical", "next_token", {"next_token": to(torch.int32)}),
    "broadcast-links": ("build_tree_out-typical", "next_sibling", {"next_sibling": broadcast}),
    "no-root": ("verify_tree_greedy-typical", "candidates", {"candidates": zeros(4, 0)}),
    "depth-minus-1": ("verify_tree_greedy-typical", "depth", {"depth": -1}),
    "16-bit-target": ("verify_tree_sampling-typical", "target_probs", {"target_probs": to(BF16)}),
    "no-target-vocabulary": (
        "verify_tree_sampling-typical",
        "target_probs",
        {"target_probs": zeros(4, 8, 0)},
    ),
    "nan-threshold": ("verify_tree_sampling-typical", "threshold_acc", {"threshold_acc": math.nan}),
    "threshold-2": ("verify_tree_sampling-typical", "threshold_single", {"threshold_single": 2.0}),
    "empty-x-indptr": ("segment_packbits-typical", "x_indptr", {"x_indptr": zeros(0)}),
    "broadcast-packed-bits": ("segment_packbits-typical", "out", {"out": broadcast}),
    "one-source-too-few": ("transfer_kv-typical", "src", {"src": lambda pools: pools[1:]}),
    "no-blocks": ("transfer_kv-typical", "max_blocks", {"max_blocks": 0}),
    "no-columns": ("argmax-typical", "logits", {"logits": zeros(3, 0)}),
}


@pytest.mark.parametrize(("name", "argument", "changes"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, name, argument, changes):
    case = BY_NAME[name]
    args = case.args()
    args = changed(args, changes)
    assert_refused(backend, case.op, args, f"{argument} must be")


def test_a_cache_of_raw_bytes_is_told_what_to_do(backend):
    args = BY_NAME[DENSE].args()
    args |= {name: args[name].to(E4M3).view(torch.uint8) for name in ("k", "v")}
    assert ".view" in assert_refused(backend, "flash_decode", args, "k")


def test_keys_that_are_their_own_values_may_share_a_cache(backend):
    args = BY_NAME["append_kv-typical"].args()
    args |= {"v": args["k"], "v_scale": args["k_scale"]}
    expected, _ = run(backend, "append_kv", Copier("cpu")(args))
    assert_same_bits(run(backend, "append_kv", args | {"v_cache": args["k_cache"]}), [expected, expected])
