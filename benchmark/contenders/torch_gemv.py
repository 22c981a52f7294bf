"""PyTorch's products of 16-bit weights, which are cuBLAS, and of INT4 ones."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.cases.gemv import Int4, LinearInputs, Unquantized, Weights, once_per_layer, unsigned_int4
from benchmark.contenders import Call, RefusedError

MOST_INT4_ROWS = 16


def cublas(case: Unquantized, inputs: LinearInputs) -> Iterator[Call]:
    yield Call(F.linear, (inputs.x, inputs.weights.weight))


@once_per_layer
def _repacked(weights: Weights) -> tuple[Tensor, Tensor]:
    codes = unsigned_int4(weights.weight).view(torch.uint8)
    weight = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)  # the even input goes high
    return weight, torch.stack((weights.scales.T, torch.zeros_like(weights.scales.T)), dim=-1).contiguous()


def builtin(case: Int4, inputs: LinearInputs) -> Iterator[Call]:
    if case.m > MOST_INT4_ROWS:
        raise RefusedError(f"its time grows in proportion to the rows, so it is timed up to {MOST_INT4_ROWS}")
    yield Call(
        lambda x, weight, scales: torch._weight_int4pack_mm(x, weight, case.group_size, scales),
        (inputs.x, *_repacked(inputs.weights)),
    )
