"""vLLM 0.26's three Triton kernels for a step of the gated delta rule. They need the whole package."""

from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.third_party.flash_linear_attention.ops import fused_recurrent_gated_delta_rule_packed_decode
from vllm.third_party.flash_linear_attention.ops.layernorm_guard import rmsnorm_fn

from benchmark.cases.gated_delta import HEAD_SIZE, DeltaInputs, DeltaStep
from benchmark.contenders import Call


def triton(case: DeltaStep, inputs: DeltaInputs) -> Iterator[Call]:
    slots, (conv_weight, a_log, dt_bias, norm_weight) = inputs.slots, inputs.weights

    def run(
        state: Tensor, conv_state: Tensor, qkv: Tensor, a: Tensor, b: Tensor, z: Tensor
    ) -> tuple[Tensor, ...]:
        mixed = causal_conv1d_update(qkv, conv_state.mT, conv_weight, None, "silu", conv_state_indices=slots)
        out = torch.empty_like(z)
        fused_recurrent_gated_delta_rule_packed_decode(
            mixed,
            a,
            b,
            a_log,
            dt_bias,
            HEAD_SIZE**-0.5,
            state,
            out[:, None],
            slots,
            use_qk_l2norm_in_kernel=True,
        )
        return rmsnorm_fn(out.flatten(0, 1), norm_weight, None, z=z.flatten(0, 1)), state, slots

    yield Call(run, inputs[:6], bytes_read=case.bytes_moved // 2)
