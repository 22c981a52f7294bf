"""sgl-kernel 0.4.5's grouped FP8 product. Working out its groups' sizes is not timed."""

from collections.abc import Callable, Iterator

import sgl_kernel
import torch
from torch import Tensor

from benchmark.cases.experts import ExpertInputs, GroupedProduct
from benchmark.contenders import Call

WORKSPACE_BYTES = 90000  # as in SGLang


def grouped_mm(
    x: Tensor, x_scales: Tensor, ids: Tensor, experts: int, n: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of the weights [experts, n, k] and their scales, for rows that are sorted by their ids."""
    rows, k = x.shape
    counts = ids.flatten().bincount(minlength=experts)
    sizes = torch.stack([counts, torch.full_like(counts, n), torch.full_like(counts, k)], dim=1).int()
    offsets = (counts.cumsum(dim=0) - counts).int()
    strides = [torch.full_like(counts, stride) for stride in (k, k, n)]
    pointers, layouts = counts.new_empty((5, experts)), sizes.new_empty((2, experts, 5))
    workspace = x.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)

    def run(weight: Tensor, scales: Tensor) -> Tensor:
        out = x.new_empty((rows, n), dtype=torch.bfloat16)
        operands = x, weight.mT, x_scales, scales.mT
        sgl_kernel.fp8_blockwise_scaled_grouped_mm(
            out, *pointers, *operands, *strides, *layouts, sizes, offsets, workspace
        )
        return out

    return run


def default(case: GroupedProduct, inputs: ExpertInputs) -> Iterator[Call]:
    run = grouped_mm(inputs.x, inputs.x_scales, inputs.ids, case.model.experts, 2 * case.model.intermediate)
    yield Call(run, (inputs.gate_up.weight, inputs.gate_up.scales), bytes_read=case.bytes_moved)
