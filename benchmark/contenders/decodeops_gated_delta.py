"""decodeops' gated delta rule."""

from collections.abc import Iterator

import torch
from torch import Tensor

import decodeops
from benchmark.cases.gated_delta import DeltaInputs, DeltaStep
from benchmark.contenders import Call


def default(case: DeltaStep, inputs: DeltaInputs) -> Iterator[Call]:
    def run(
        state: Tensor, conv_state: Tensor, qkv: Tensor, a: Tensor, b: Tensor, z: Tensor
    ) -> tuple[Tensor, ...]:
        out, shared = torch.empty_like(z), inputs.weights._asdict()
        decodeops.gated_delta_decode(
            out, state, conv_state.mT, qkv, a=a, b=b, z=z, slots=inputs.slots, null_slot=0, **shared
        )
        return out, state, inputs.slots

    yield Call(run, inputs[:6], bytes_read=case.bytes_moved // 2)
