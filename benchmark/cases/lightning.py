"""The step of linear attention, in bf16 with state slots."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from decodeops import reference


class StepInputs(NamedTuple):
    state: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    slopes: Tensor
    slots: Tensor


@dataclass(frozen=True, kw_only=True)
class Step(Case):
    batch: int
    heads: int
    head_size: int
    in_place: bool = True

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.head_size, self.head_size

    @property
    def bytes_moved(self) -> int:
        return self.batch * self.heads * self.head_size * (2 * 4 * self.head_size + 4 * 2)

    def make_inputs(self, generator: torch.Generator) -> StepInputs:
        q, k, v = normal(generator, 3, *self.state_shape[:3], dtype=torch.bfloat16)
        slopes = torch.linspace(-1, -8, self.heads, device=q.device).exp2()
        slots = torch.randperm(self.batch, device=q.device, generator=generator).int()
        return StepInputs(normal(generator, *self.state_shape, dtype=torch.float32), q, k, v, slopes, slots)

    def reference(self, inputs: StepInputs) -> Tensor:
        state, q, k, v, slopes, slots = inputs
        out, new_state = torch.empty_like(v, dtype=torch.float32), state.clone()
        reference.lightning_attention_decode(out, new_state, q, k, v, slopes, slots=slots)
        return _joined(out, new_state[slots])

    def error(self, result: Any, expected: Tensor) -> float:
        """The result is the output, the states, and the place of each request's among them."""
        out, state, slots = result
        return super().error(_joined(out, state[slots]), expected)


def _joined(out: Tensor, state: Tensor) -> Tensor:
    return torch.cat([out.float().reshape_as(state[:, :, :1]), state], dim=2)


def _suite(batch: int) -> Suite:
    """MiniMax-Text-01's heads, whole and split eight ways, and the size that sgl-kernel is tested at."""
    cases = [
        Step(name=f"{heads} heads of {size}", batch=batch, heads=heads, head_size=size)
        for heads, size in [(64, 128), (8, 128), (64, 96)]
    ]
    title = f"lightning_attention_decode, batch {batch}"
    return Suite(f"lightning-b{batch}", title, cases, ("decodeops", "sgl-kernel"))


SUITES = [_suite(1), _suite(64)]
