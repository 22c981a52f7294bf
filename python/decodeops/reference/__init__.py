"""The specification of every op, in plain PyTorch.

These functions compute the ops' results for CPU tensors. Called directly, they run on any device, without
the ops' checks. They work in fp32, or in float64 when the activations (`q`, `v` or `x`) are float64.
"""

from decodeops.reference.activation import gelu_and_mul, silu_and_mul
from decodeops.reference.all_reduce import all_reduce
from decodeops.reference.attention import append_kv, flash_decode, gqa_paged_decode, merge_state, merge_states
from decodeops.reference.experts import moe_gemv
from decodeops.reference.gated_delta import gated_delta_decode
from decodeops.reference.gemv import fp4_gemv, gemv, gemv_int4
from decodeops.reference.indexer import append_latent, indexer_logits, topk_indices
from decodeops.reference.layers import decoder_layers
from decodeops.reference.lightning import lightning_attention_decode
from decodeops.reference.mla import mla_paged_decode, sparse_mla_decode
from decodeops.reference.moe import moe_align, moe_combine, moe_permute, moe_route
from decodeops.reference.norm import fused_add_rmsnorm, rmsnorm
from decodeops.reference.quantize import dequantize_fp4, dequantize_int4, quantize_fp4
from decodeops.reference.quantize8 import quantize_fp8, quantize_int8
from decodeops.reference.rope import rope, rope_append_kv, rope_paged_decode
from decodeops.reference.sampling import apply_token_bitmask, argmax, renorm_probs, sample
from decodeops.reference.scaled import scaled_gemv
from decodeops.reference.sparse import sparse_attention, vertical_slash_indices
from decodeops.reference.speculative import find_candidate_draft
from decodeops.reference.transfer import transfer_kv
from decodeops.reference.trees import build_tree, segment_packbits, verify_tree_greedy, verify_tree_sampling

__all__ = [
    "all_reduce",
    "append_kv",
    "append_latent",
    "apply_token_bitmask",
    "argmax",
    "build_tree",
    "decoder_layers",
    "dequantize_fp4",
    "dequantize_int4",
    "find_candidate_draft",
    "flash_decode",
    "fp4_gemv",
    "fused_add_rmsnorm",
    "gated_delta_decode",
    "gelu_and_mul",
    "gemv",
    "gemv_int4",
    "gqa_paged_decode",
    "indexer_logits",
    "lightning_attention_decode",
    "merge_state",
    "merge_states",
    "mla_paged_decode",
    "moe_align",
    "moe_combine",
    "moe_gemv",
    "moe_permute",
    "moe_route",
    "quantize_fp4",
    "quantize_fp8",
    "quantize_int8",
    "renorm_probs",
    "rmsnorm",
    "rope",
    "rope_append_kv",
    "rope_paged_decode",
    "sample",
    "scaled_gemv",
    "segment_packbits",
    "silu_and_mul",
    "sparse_attention",
    "sparse_mla_decode",
    "topk_indices",
    "transfer_kv",
    "verify_tree_greedy",
    "verify_tree_sampling",
    "vertical_slash_indices",
]
