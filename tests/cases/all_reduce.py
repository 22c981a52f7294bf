"""Cases of the all_reduce family, in which the other ranks have already arrived.

A part is a multiple of 512 bytes, and a block moves 32 KB at a time. test_all_reduce.py has ranks that wait.
"""

from itertools import product

import torch

from cases.case import Case
from cases.gemv import outer_shape
from decodeops._samples.all_reduce import last_to_arrive
from decodeops.reference.all_reduce import HEADER_BYTES, STEP, headers
from support.tensors import BF16, F32, FLOATS, poisoned, short_name


def used_buffers(ranks, channels=2, payload=1024, steps=0):
    """As they are after an even number of steps on every channel, with NaN in their payloads."""
    buffers = [poisoned((channels, 2, ranks, HEADER_BYTES + payload), torch.uint8) for _ in range(ranks)]
    for buffer in buffers:
        buffer[..., :HEADER_BYTES] = 0
        headers(buffer)[:, 0, :, STEP] = steps
        headers(buffer)[:, 1, :, STEP] = max(steps - 1, 0)
    return buffers


def no_faults(ranks):
    return torch.zeros((ranks, 2), dtype=torch.int32)


def arrival(random, batch=3, columns=150, dtype=BF16, ranks=3, rank=1, two_shot=False, **buffers):
    inputs = [random.normal((*outer_shape(batch), columns), dtype) for _ in range(ranks)]
    if batch == 0:
        return {"x": inputs[rank], "buffers": used_buffers(ranks), "faults": no_faults(ranks), "rank": rank}
    return last_to_arrive(inputs, used_buffers(ranks, **buffers), rank, two_shot)


def cases():
    for two_shot in (False, True):

        def case(name, two_shot=two_shot, **parameters):
            name += "-two-shot" * two_shot
            return Case("all_reduce", name, arrival, two_shot=two_shot, **parameters)

        for dtype, columns in product(FLOATS, (1, 149)):
            yield case(f"{short_name(dtype)}-h{columns}", dtype=dtype, columns=columns, sanitize=columns > 1)
        for ranks, rank in [(2, 0), (4, 3), (5, 2), (8, 7)]:
            yield case(f"rank-{rank}-of-{ranks}", ranks=ranks, rank=rank, batch=2, columns=1000, payload=2048)
        yield case("long-parts", ranks=2, channels=1, payload=40960, batch=(), columns=20479, sanitize=True)
        yield case("short-mailboxes", channels=16, payload=48, dtype=F32, batch=(2, 3), columns=56)
        yield case("steps-wrap-around", steps=2**32 - 2)
    yield Case("all_reduce", "two-tiles-a-channel", arrival, columns=680, sanitize=True)
    yield Case("all_reduce", "typical", arrival, batch=4, columns=168, two_shot=True, steps=6)
    yield Case("all_reduce", "empty", arrival, batch=0)


CASES = list(cases())
