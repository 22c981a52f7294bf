"""vLLM 0.26's fused MoE: its Triton kernels, with the settings that it ships for the GPU, and Marlin MoE.

Unlike most of its kernels, these need the whole package and its dependencies.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

from benchmark.cases.experts import ExpertInputs, ExpertLayer
from benchmark.cases.scaled import BLOCK
from benchmark.contenders import FP8_MATH_TOLERANCE, TOLERANCE, Call
from benchmark.contenders._experts import routed_call
from benchmark.contenders.vllm_gemv import marlin_weights, marlin_workspace

MARLIN_BLOCKS = 4  # for each multiprocessor, as in the engine


def triton(case: ExpertLayer, inputs: ExpertInputs) -> Iterator[Call]:
    x, gate_up, down = inputs[:3]
    options: dict[str, Any] = (
        {"use_fp8_w8a8": True, "block_shape": [BLOCK, BLOCK]} if case.is_eight_bit else {}
    )

    def run(ids: Tensor, w1: Tensor, w2: Tensor, w1_scale: Tensor | None, w2_scale: Tensor | None) -> Tensor:
        return fused_experts_impl(
            x, w1, w2, inputs.routing_weights, ids, w1_scale=w1_scale, w2_scale=w2_scale, **options
        )

    stacks = gate_up.weight, down.weight, gate_up.scales, down.scales
    yield routed_call(case, inputs, run, *stacks, tolerance=FP8_MATH_TOLERANCE if options else TOLERANCE)


def sum_choices(products: Tensor, out: Tensor, *routing: Tensor | None) -> Tensor:
    """The engine's kernel, where the function's own default is torch's slower one."""
    _custom_ops.moe_sum(products, out)
    return out


def marlin(case: ExpertLayer, inputs: ExpertInputs) -> Iterator[Call]:
    gate_up, down = marlin_weights(inputs.gate_up), marlin_weights(inputs.down)
    layer = partial(
        fused_marlin_moe,
        quant_type_id=gate_up.type_id,
        workspace=marlin_workspace(inputs.x.device, MARLIN_BLOCKS),
        moe_sum=sum_choices,
        **{
            f"global_scale{index}": stack.global_scale.repeat(case.model.experts)
            for index, stack in enumerate((gate_up, down), start=1)
            if stack.global_scale is not None
        },
    )

    def run(ids: Tensor, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor) -> Tensor:
        return layer(inputs.x, w1, w2, None, None, w1_scale, w2_scale, inputs.routing_weights, ids)

    yield routed_call(case, inputs, run, gate_up.weight, down.weight, gate_up.scales, down.scales)
