"""CUDA kernels for LLM decoding, as PyTorch ops.

Importing the package registers `torch.ops.decodeops.*`. The functions here are typed wrappers of those ops.
"""

from decodeops import _library, formats  # noqa: F401  The library defines the ops, so it comes first
from decodeops.ops.activation import gelu_and_mul, silu_and_mul
from decodeops.ops.all_reduce import all_reduce
from decodeops.ops.attention import (
    append_kv,
    flash_decode,
    flash_decode_out,
    gqa_paged_decode,
    gqa_paged_decode_out,
    merge_state,
    merge_state_out,
    merge_states,
)
from decodeops.ops.experts import moe_gemv
from decodeops.ops.gemv import fp4_gemv, gemv, gemv_int4
from decodeops.ops.indexer import append_latent, indexer_logits, topk_indices
from decodeops.ops.layers import decoder_layers
from decodeops.ops.lightning import gated_delta_decode, lightning_attention_decode
from decodeops.ops.mla import mla_paged_decode, mla_paged_decode_out, sparse_mla_decode
from decodeops.ops.moe import moe_align, moe_combine, moe_permute, moe_route
from decodeops.ops.norm import fused_add_rmsnorm, rmsnorm
from decodeops.ops.quantize import dequantize_fp4, dequantize_int4, quantize_fp4
from decodeops.ops.quantize8 import quantize_fp8, quantize_int8
from decodeops.ops.rope import rope, rope_append_kv, rope_paged_decode
from decodeops.ops.sampling import apply_token_bitmask, argmax, renorm_probs, sample
from decodeops.ops.scaled import scaled_gemv
from decodeops.ops.sparse import sparse_attention, sparse_attention_out, vertical_slash_indices
from decodeops.ops.speculative import find_candidate_draft
from decodeops.ops.transfer import transfer_kv
from decodeops.ops.trees import (
    build_tree,
    build_tree_out,
    segment_packbits,
    verify_tree_greedy,
    verify_tree_sampling,
)

__version__ = "0.1.0"

__all__ = [
    "all_reduce",
    "append_kv",
    "append_latent",
    "apply_token_bitmask",
    "argmax",
    "build_tree",
    "build_tree_out",
    "decoder_layers",
    "dequantize_fp4",
    "dequantize_int4",
    "find_candidate_draft",
    "flash_decode",
    "flash_decode_out",
    "fp4_gemv",
    "fused_add_rmsnorm",
    "gated_delta_decode",
    "gelu_and_mul",
    "gemv",
    "gemv_int4",
    "gqa_paged_decode",
    "gqa_paged_decode_out",
    "indexer_logits",
    "lightning_attention_decode",
    "merge_state",
    "merge_state_out",
    "merge_states",
    "mla_paged_decode",
    "mla_paged_decode_out",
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
    "sparse_attention_out",
    "sparse_mla_decode",
    "topk_indices",
    "transfer_kv",
    "verify_tree_greedy",
    "verify_tree_sampling",
    "vertical_slash_indices",
]
