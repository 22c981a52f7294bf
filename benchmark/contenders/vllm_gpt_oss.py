"""vLLM 0.26's Marlin MoE on gpt-oss's experts. It needs the whole package."""

from collections.abc import Iterator
from functools import lru_cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin

from benchmark.cases.experts import ExpertInputs
from benchmark.cases.gemv import Weights
from benchmark.cases.gpt_oss import GptOssLayer
from benchmark.contenders import Call
from benchmark.contenders._experts import routed_call
from benchmark.contenders.vllm import SCALAR_TYPES
from benchmark.contenders.vllm_experts import MARLIN_BLOCKS, sum_choices
from benchmark.contenders.vllm_gemv import marlin_workspace

HIDDEN_STEP, INTERMEDIATE_STEP = 256, 128  # the engine pads both sizes for Marlin


def _padded(tensor: Tensor, *sizes: int) -> Tensor:
    """With zeros at the ends of its last dimensions."""
    more = [size - old for size, old in zip(reversed(sizes), reversed(tensor.shape), strict=False)]
    return F.pad(tensor, [side for each in more for side in (0, each)])


def _padded_sizes(case: GptOssLayer) -> tuple[int, int]:
    _, _, hidden, intermediate = case.model
    return hidden + -hidden % HIDDEN_STEP, intermediate + -intermediate % INTERMEDIATE_STEP


@lru_cache(maxsize=1)
def _repacked(case: GptOssLayer, gate_up: Weights, down: Weights) -> tuple[Tensor, ...]:
    (hidden, inner), (bias1, bias2) = _padded_sizes(case), case.biases(down.weight.device)
    return prepare_moe_mxfp4_layer_for_marlin(
        SimpleNamespace(params_dtype=torch.bfloat16),
        _padded(gate_up.weight, 2 * inner, hidden // 2),
        _padded(down.weight, hidden, inner // 2),
        _padded(gate_up.scales, 2 * inner, hidden // 32),
        _padded(down.scales, hidden, inner // 32),
        _padded(bias1, 2 * inner),
        _padded(bias2, hidden),
    )


def marlin(case: GptOssLayer, inputs: ExpertInputs) -> Iterator[Call]:
    """Padding x is not timed."""
    *stacks, bias1, bias2 = _repacked(GptOssLayer(model=case.model, tokens=0), inputs.gate_up, inputs.down)
    x, workspace = _padded(inputs.x, _padded_sizes(case)[0]), marlin_workspace(inputs.x.device, MARLIN_BLOCKS)
    options = {"activation": MoEActivation.SWIGLUOAI, "workspace": workspace, "moe_sum": sum_choices}

    def run(ids: Tensor, w1: Tensor, w2: Tensor, *scales: Tensor) -> Tensor:
        routing = inputs.routing_weights, ids
        out = fused_marlin_moe(
            x, w1, w2, bias1, bias2, *scales, *routing, SCALAR_TYPES.float4_e2m1f.id, **options
        )
        return out[:, : case.model.hidden]

    yield routed_call(case, inputs, run, *stacks)
