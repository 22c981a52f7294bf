"""QServe's product of INT4 weights and INT8 activations, from sgl-kernel 0.4.5. Its result is fp16."""

from collections.abc import Iterator

import sgl_kernel
import torch
from torch import Tensor

from benchmark.cases.gemv import (
    W4A8_ROW_SCALE,
    LinearInputs,
    W4a8,
    Weights,
    nibbles,
    once_per_layer,
    unsigned_int4,
)
from benchmark.contenders import Call


def _interleaved_codes(codes: Tensor) -> Tensor:
    outputs, inputs = codes.shape
    low, high = codes.view(outputs // 32, 2, 2, 8, inputs // 32, 2, 4, 4).permute(1, 0, 4, 3, 6, 5, 2, 7)
    return (low | high << 4).reshape(outputs, -1).view(torch.int8)


def _interleaved_groups(values: Tensor) -> Tensor:
    return values.T.unflatten(1, (-1, 4, 8)).mT.flatten(1).contiguous()


@once_per_layer
def _repacked(weights: Weights) -> tuple[Tensor, ...]:
    """A weight is (code * step + offset) * the row's scale."""
    codes = _interleaved_codes(nibbles(unsigned_int4(weights.weight)))
    steps = (weights.scales / W4A8_ROW_SCALE).to(torch.int8)
    row_scales = steps.new_full((len(steps),), W4A8_ROW_SCALE, dtype=torch.float16)
    return codes, _interleaved_groups(-8 * steps), _interleaved_groups(steps), row_scales


def default(case: W4a8, inputs: LinearInputs) -> Iterator[Call]:
    arguments = inputs.x, *_repacked(inputs.weights), inputs.x_scales.flatten().half()
    yield Call(sgl_kernel.qserve_w4a8_per_group_gemm, arguments)
