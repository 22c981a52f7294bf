"""From a weight matrix to the arguments of a GEMV, and back."""

from decodeops.formats.int4 import Int4Weight, pack_int4, quantize_int4
from decodeops.formats.nvfp4 import Nvfp4Weight, pack_fp4, quantize_nvfp4
from decodeops.reference.gemv import dequantize_int4, dequantize_nvfp4, unpack_fp4, unpack_int4

__all__ = [
    "Int4Weight",
    "Nvfp4Weight",
    "dequantize_int4",
    "dequantize_nvfp4",
    "pack_fp4",
    "pack_int4",
    "quantize_int4",
    "quantize_nvfp4",
    "unpack_fp4",
    "unpack_int4",
]
