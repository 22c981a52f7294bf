"""decodeops' 8-bit quantisers."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import decodeops
from benchmark.cases.quantize8 import GROUP, ROUNDING_TOLERANCE, STATIC_SCALE, QuantizeBytes
from benchmark.contenders import Call


def default(case: QuantizeBytes, x: Tensor) -> Iterator[Call]:
    run = partial(
        decodeops.quantize_int8 if case.code == torch.int8 else decodeops.quantize_fp8,
        scale=x.new_full((1,), STATIC_SCALE, dtype=torch.float32) if case.scaling == "static" else None,
        group_size=GROUP if case.scaling == "group" else None,
        per_tensor=case.scaling == "tensor",
    )
    yield Call(run, (x,), tolerance=ROUNDING_TOLERANCE)
