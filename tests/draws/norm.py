"""Random calls of the norms."""

from functools import partial

from cases import norm


def rows(make, draw):
    shape = {"batch": draw.rows(), "columns": draw.size(2500 * draw.wide, draw.choice((1, 8)))}
    dtypes = {"dtype": draw.float_dtype(), "weight_dtype": draw.float_dtype()}
    return make(draw.tensors, **shape, **dtypes, **draw.some(add_one=True, eps=draw.uniform(0, 0.1)))


DRAWS = {op: partial(rows, make) for op, make in norm.MAKERS.items()}
