"""decodeops' linear attention."""

from collections.abc import Iterator

import torch
from torch import Tensor

import decodeops
from benchmark.cases.lightning import Step, StepInputs
from benchmark.contenders import Call


def default(case: Step, inputs: StepInputs) -> Iterator[Call]:
    def run(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        out = torch.empty_like(v)
        decodeops.lightning_attention_decode(out, state, q, k, v, inputs.slopes, slots=inputs.slots)
        return out, state, inputs.slots

    yield Call(run, inputs[:4])
