"""Random calls of the gates."""

from cases import activation


def gates(draw, **options):
    columns = draw.size(2500 * draw.wide, draw.choice((1, 8)))
    return activation.gates(draw.tensors, draw.rows(), columns, draw.float_dtype(), **options)


DRAWS = {"silu_and_mul": gates, "gelu_and_mul": lambda draw: gates(draw, tanh=draw.flag())}
