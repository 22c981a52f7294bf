"""vLLM 0.26's fused MoE: its Triton kernels, with the settings that it ships for the GPU, and Marlin MoE.

Unlike its other kernels, these need the whole package and its dependencies.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from benchmark.cases.experts import GROUP, ExpertLayer, LayerInputs, Stack
from benchmark.contenders import FP8_MATH_TOLERANCE, TOLERANCE, Call

OPTIONS = {
    "bf16": {},
    "fp8": {"use_fp8_w8a8": True, "block_shape": [GROUP, GROUP]},
    "int4": {"use_int4_w4a16": True, "block_shape": [0, GROUP]},
}


def _unsigned(stack: Stack) -> Stack:
    """INT4 as bytes of codes plus 8."""
    if stack.weight.dtype != torch.int32:
        return stack
    return Stack(stack.weight.view(torch.uint8) ^ 0x88, stack.scales)


def default(case: ExpertLayer, inputs: LayerInputs) -> Iterator[Call]:
    def run(x: Tensor, w1: Tensor, w1_scale: Tensor | None, w2: Tensor, w2_scale: Tensor | None) -> Tensor:
        out: Tensor = fused_experts_impl(
            x, w1, w2, inputs.weights, inputs.ids, w1_scale=w1_scale, w2_scale=w2_scale, **OPTIONS[case.kind]
        )
        return out

    yield Call(
        run,
        (inputs.x, *_unsigned(inputs.gate_up), *_unsigned(inputs.down)),
        tolerance=FP8_MATH_TOLERANCE if case.kind == "fp8" else TOLERANCE,
        bytes_read=case.bytes_moved,
    )


def _repacked(stack: Stack) -> Stack:
    assert stack.scales is not None
    codes = _unsigned(stack).weight.view(torch.int32).mT.contiguous()
    experts, words, n = codes.shape
    no_order = codes.new_empty((experts, 0))
    return Stack(
        _custom_ops.gptq_marlin_moe_repack(codes, no_order, 8 * words, n, 4),
        marlin_utils.marlin_moe_permute_scales(stack.scales.mT.contiguous(), 8 * words, n, GROUP),
    )


def marlin(case: ExpertLayer, inputs: LayerInputs) -> Iterator[Call]:
    workspace = marlin_utils.marlin_make_workspace_new(inputs.x.device, 4)
    routing = inputs.weights, inputs.ids, scalar_types.uint4b8.id

    def run(x: Tensor, w1: Tensor, w1_scale: Tensor, w2: Tensor, w2_scale: Tensor) -> Tensor:
        out: Tensor = fused_marlin_moe(
            x, w1, w2, None, None, w1_scale, w2_scale, *routing, workspace=workspace, moe_sum=_sum_choices
        )
        return out

    yield Call(
        run, (inputs.x, *_repacked(inputs.gate_up), *_repacked(inputs.down)), bytes_read=case.bytes_moved
    )


def _sum_choices(products: Tensor, out: Tensor, *routing: Tensor | None) -> Tensor:
    """The engine's kernel, where the function's own default is torch's slower one."""
    _custom_ops.moe_sum(products, out)
    return out


def warm_up(cases: Sequence[ExpertLayer], make_inputs: Callable[[ExpertLayer], LayerInputs]) -> None:
    """Marlin MoE's first call can take over a minute."""
    for case in cases:
        for adapter in (default, marlin) if case.kind == "int4" else (default,):
            for call in adapter(case, make_inputs(case)):
                call.run(*call.arguments)
