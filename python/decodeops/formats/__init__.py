"""From a weight matrix, or from a checkpoint's tensors, to the arguments of a GEMV."""

from decodeops.formats.int4 import Int4Weight, quantize_int4
from decodeops.formats.nvfp4 import Nvfp4Weight, quantize_nvfp4, swizzle_scales, unswizzle_scales
from decodeops.reference.codes import pack_fp4, pack_int4, unpack_fp4, unpack_int4

__all__ = [
    "Int4Weight",
    "Nvfp4Weight",
    "pack_fp4",
    "pack_int4",
    "quantize_int4",
    "quantize_nvfp4",
    "swizzle_scales",
    "unpack_fp4",
    "unpack_int4",
    "unswizzle_scales",
]
