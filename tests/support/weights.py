"""What a packed weight stands for, and checkpoints that are made from float tensors."""

import re

from decodeops import formats, reference
from support.tensors import F16, F32

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}


def dequantize(packed, dtype=F32):
    function = (
        reference.dequantize_int4 if isinstance(packed, formats.Int4Weight) else reference.dequantize_fp4
    )
    return function(**packed._asdict(), out_dtype=dtype)


def quantise_stored(tensors, layers, kind="gptq"):
    """A checkpoint with the matrices that match `layers` in 4 bits, and the float one that it stands for."""
    from support.engines import store  # Which imports this module

    quantised, floats = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if re.search(layers, name) and weight.dim() == 2:
            own, floats[name] = store(kind, quantised.pop(name).to(F16))
            quantised |= {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}
    return quantised, floats
