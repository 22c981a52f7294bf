"""Cases of the sampling family: rows that fit a thread, a block or neither, and the values that tie."""

import math
from itertools import product

import torch

from cases.case import Case
from support.tensors import BF16, F32, FLOATS, embedded, short_name


def logits(random, batch=3, columns=1000, dtype=F32, aligned=True):
    values = random.normal((*((batch,) if isinstance(batch, int) else batch), columns), dtype)
    return {"logits": values if aligned else embedded(values, aligned=False)}


def awkward_logits(random, columns, dtype):
    """A row for each way in which a comparison can go wrong, with the winner anywhere."""

    def row(rest, *planted):
        values = torch.zeros(columns, device=random.device) + rest
        places = random.integers((len(planted),), 0, columns).sort().values
        for place, value in zip(places.tolist(), planted, strict=True):
            values[place] = value
        return values

    inf, nan, tiniest = math.inf, math.nan, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    noise = random.uniform((columns,), -2, -1)
    rows = [noise, row(1.0), row(nan), row(-inf), row(inf), row(-inf, torch.finfo(dtype).min)]
    rows += [row(noise, 3, 3, 3), row(noise, inf, inf), row(noise, inf, nan, nan), row(noise, -nan, nan, inf)]
    rows += [row(noise, -0.0, 0.0), row(noise, 0.0, -0.0), row(0.0, tiniest)]
    for place in (0, -1):
        rows.append(row(-inf))
        rows[-1][place] = -5
    return {"logits": torch.stack(rows).to(dtype)}


def argmax_cases():
    for dtype in FLOATS:
        name = short_name(dtype)
        for columns, aligned in product((1, 3, 8, 33, 1025, 40003), (True, False)):
            shape = {"columns": columns, "dtype": dtype, "aligned": aligned}
            suffix = f"v{columns}" + "-misaligned" * (not aligned)
            yield Case("argmax", f"{name}-{suffix}", logits, sanitize=columns in (33, 40003), **shape)
        for columns in (5, 777, 20001):
            yield Case("argmax", f"{name}-awkward{columns}", awkward_logits, columns=columns, dtype=dtype)
        yield Case(
            "argmax", f"{name}-one-long-row", logits, batch=(), columns=151936, dtype=dtype, sanitize=True
        )
        yield Case("argmax", f"{name}-awkward151937", awkward_logits, columns=151937, dtype=dtype, large=True)
    yield Case("argmax", "3d", logits, batch=(2, 3))
    yield Case("argmax", "many-rows", logits, batch=150, columns=50, dtype=BF16)
    yield Case("argmax", "typical", logits, batch=4)
    yield Case("argmax", "empty", logits, batch=0)
    yield Case("argmax", "64x151936", logits, batch=64, columns=151936, large=True)
    yield Case("argmax", "70000x17", logits, batch=70000, columns=17, large=True)


CASES = list(argmax_cases())
