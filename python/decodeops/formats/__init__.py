"""From a weight matrix, or from a checkpoint's tensors, to the arguments of a GEMV."""

from decodeops.formats.checkpoints import from_checkpoint
from decodeops.formats.fp8 import Fp8Weight, quantize_fp8
from decodeops.formats.fusion import fuse
from decodeops.formats.int4 import Int4Weight, quantize_int4
from decodeops.formats.mxfp4 import Mxfp4Weight, read_mxfp4
from decodeops.formats.nvfp4 import Nvfp4Weight, quantize_nvfp4, swizzle_scales, unswizzle_scales
from decodeops.formats.qserve import from_qserve_per_channel, from_qserve_per_group
from decodeops.formats.schemes import Scheme, UnsupportedScheme, read_scheme
from decodeops.reference.codes import pack_fp4, pack_int4, unpack_fp4, unpack_int4

__all__ = [
    "Fp8Weight",
    "Int4Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "Scheme",
    "UnsupportedScheme",
    "from_checkpoint",
    "from_qserve_per_channel",
    "from_qserve_per_group",
    "fuse",
    "pack_fp4",
    "pack_int4",
    "quantize_fp8",
    "quantize_int4",
    "quantize_nvfp4",
    "read_mxfp4",
    "read_scheme",
    "swizzle_scales",
    "unpack_fp4",
    "unpack_int4",
    "unswizzle_scales",
]
