"""Random calls of the 8-bit quantisers."""

from cases import quantize8


def activations(draw):
    found = draw.choice(({}, {"per_tensor": True}, {"group_size": draw.size(1200, 8)}, {"group_size": 128}))
    given = {"scale": draw.choice(((), (1,)))}
    scaling = given if draw.random() < 0.25 else found | draw.flags("power_of_two")
    sizes = draw.rows(20 * draw.wide), draw.size(2400 * draw.wide, draw.choice((8, 128)))
    return quantize8.activations(draw.tensors, *sizes, draw.float_dtype(), spread=draw.size(10), **scaling)


DRAWS = dict.fromkeys(quantize8.OPS, activations)
