"""decodeops' products of 8-bit operands."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import decodeops
from benchmark.cases.scaled import Batched, Scaled, W4a8, W4a8Inputs
from benchmark.contenders import Call
from decodeops.formats import pack_int4


def _w4a8(inputs: W4a8Inputs, **options: Any) -> Call:
    """With fp32 scales, as the conversion of QServe's groups gives."""

    def run(weight: Tensor, scales: Tensor, x: Tensor, zeros: Tensor, x_scales: Tensor) -> Tensor:
        return decodeops.gemv_int4(weight, scales, x, zeros, x_scales=x_scales, **options)

    weight, scales = (
        pack_int4(inputs.codes.view(torch.int8) - 8),
        inputs.steps * inputs.scales.float()[:, None],
    )
    return Call(run, (weight, scales, inputs.x, inputs.zeros - 8, inputs.x_scales.float()))


def plain(case: Scaled | Batched | W4a8, inputs: Any, **options: Any) -> Iterator[Call]:
    options["out_dtype"] = case.dtype
    if isinstance(case, W4a8):
        yield _w4a8(inputs, **options)
    else:
        yield Call(partial(decodeops.scaled_gemv, **options), inputs)


constant_weights = partial(plain, constant_weights=True)
