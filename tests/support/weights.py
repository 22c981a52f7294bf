"""What a packed weight stands for."""

from decodeops import formats, reference
from support.tensors import F32


def dequantize(packed, dtype=F32):
    function = (
        reference.dequantize_int4 if isinstance(packed, formats.Int4Weight) else reference.dequantize_fp4
    )
    return function(**packed._asdict(), out_dtype=dtype)
