"""The floor of linear attention: the fastest way in which torch reads the state and writes as much."""

from collections.abc import Iterator

import torch

from benchmark.cases.lightning import Step
from benchmark.contenders import Call


def read(case: Step, inputs: None) -> Iterator[Call]:
    state, other = torch.randn((2, *case.state_shape), device="cuda")
    yield Call(torch.Tensor.copy_, (other, state), "copy_")
    yield Call(lambda state, other: torch.neg(state, out=other), (state, other), "elementwise")
    yield Call(torch.neg_, (state,), "elementwise, in place")
