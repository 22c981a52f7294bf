"""Random calls of the conversions to and from 4 bits."""

from cases import quantize


def matrix(draw):
    return {"batch": draw.size(70 * draw.wide), "k": draw.size(800, 32), "dtype": draw.float_dtype()}


def int4(draw):
    options = draw.some(zeros=128, perm=draw.index_dtype(), out_dtype=draw.float_dtype())
    return quantize.int4(draw.tensors, group=draw.size(512, 32), **matrix(draw), **options)


def fp4(draw):
    options = draw.some(alpha=(), matrices=draw.size(3), out_dtype=draw.float_dtype(), mx=quantize.E8M0)
    return quantize.fp4(draw.tensors, **matrix(draw), **options)


def activations(draw):
    return quantize.activations(
        draw.tensors, **matrix(draw), **draw.some(global_scale=(), spread=draw.size(10))
    )


DRAWS = {"dequantize_int4": int4, "dequantize_fp4": fp4, "quantize_fp4": activations}
