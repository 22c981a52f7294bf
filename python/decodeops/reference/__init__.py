"""The specification of every op, in plain PyTorch.

These functions compute the ops' results for CPU tensors. Called directly, they run on any device, without
the ops' checks. They work in fp32, or in float64 when the activations (`q`, `v` or `x`) are float64.
"""

from decodeops.reference.attention import append_kv, flash_decode, gqa_paged_decode, merge_state, merge_states
from decodeops.reference.gemv import fp4_gemv, gemv, gemv_int4
from decodeops.reference.quantize import dequantize_fp4, dequantize_int4, quantize_fp4
from decodeops.reference.sampling import argmax

__all__ = [
    "append_kv",
    "argmax",
    "dequantize_fp4",
    "dequantize_int4",
    "flash_decode",
    "fp4_gemv",
    "gemv",
    "gemv_int4",
    "gqa_paged_decode",
    "merge_state",
    "merge_states",
    "quantize_fp4",
]
