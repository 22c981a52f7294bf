"""The quantize family has no error bounds: it gives its references' values exactly."""

from decodeops import reference
from oracles.expected import Expected


def exactly(function, *names):
    def oracle(**args):
        results = function(**args)
        results = results if len(names) > 1 else [results]
        return tuple(Expected(name, value, value.dtype) for name, value in zip(names, results, strict=True))

    return oracle


ORACLES = {
    "dequantize_int4": exactly(reference.dequantize_int4, "out"),
    "dequantize_fp4": exactly(reference.dequantize_fp4, "out"),
    "quantize_fp4": exactly(reference.quantize_fp4, "codes", "scales"),
}
