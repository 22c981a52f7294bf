"""A layer's step of the gated delta rule, from the projections' results to the gated norm's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from decodeops import reference

HEAD_SIZE, TAPS, BF16 = 128, 4, torch.bfloat16


class DeltaWeights(NamedTuple):
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor


class DeltaInputs(NamedTuple):
    state: Tensor  # As in vLLM, slot 0 is no request's
    conv_state: Tensor  # [slots, inputs, channels]
    qkv: Tensor
    a: Tensor
    b: Tensor
    z: Tensor
    slots: Tensor
    weights: DeltaWeights


@dataclass(frozen=True, kw_only=True)
class DeltaStep(Case):
    batch: int
    key_heads: int
    heads: int
    state_dtype: torch.dtype
    in_place: bool = True

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.heads) * HEAD_SIZE

    @property
    def bytes_moved(self) -> int:
        state = 2 * self.heads * HEAD_SIZE**2 * self.state_dtype.itemsize
        return self.batch * (state + 2 * (2 * TAPS - 1) * self.channels + 4 * self.heads * HEAD_SIZE)

    def make_inputs(self, generator: torch.Generator) -> DeltaInputs:
        def bf16(*shape: int) -> Tensor:
            return normal(generator, *shape, dtype=BF16)

        batch, heads, channels = self.batch, self.heads, self.channels
        state = normal(generator, batch + 1, heads, HEAD_SIZE, HEAD_SIZE, dtype=self.state_dtype)
        slots = torch.randperm(batch, device=state.device, generator=generator).int() + 1
        weights = DeltaWeights(
            bf16(channels, TAPS) / 2, bf16(heads).float() / 2 - 2, bf16(heads), bf16(HEAD_SIZE)
        )
        tokens = bf16(batch, channels), bf16(batch, heads), bf16(batch, heads), bf16(batch, heads, HEAD_SIZE)
        return DeltaInputs(state, bf16(batch + 1, TAPS - 1, channels), *tokens, slots, weights)

    def reference(self, inputs: DeltaInputs) -> Tensor:
        state, conv_state, qkv, a, b, z, slots, weights = inputs
        out, state = torch.empty_like(z, dtype=torch.float32), state.to(torch.float32, copy=True)
        reference.gated_delta_decode(
            out, state, conv_state.clone().mT, qkv, a=a, b=b, z=z, slots=slots, **weights._asdict()
        )
        return _by_request(out, state[slots])

    def error(self, result: Any, expected: Tensor) -> float:
        """The result is the output, the states, and the place of each request's among them."""
        out, state, slots = result
        return super().error(_by_request(out, state[slots]), expected)


def _by_request(out: Tensor, state: Tensor) -> Tensor:
    """Rows with as many elements as a request's output. The first is that output."""
    return torch.cat(
        [out.float().view(len(state), 1, -1), state.float().view(len(state), HEAD_SIZE, -1)], dim=1
    )


MODELS = {
    "Qwen3-Next": (16, 32, torch.float32),
    "Qwen3-Next, bf16 states": (16, 32, BF16),
    "Qwen3.5-27B": (16, 48, torch.float32),
    "Qwen3.5-397B/4": (4, 16, torch.float32),
}


def _suite(batch: int) -> Suite:
    cases = [
        DeltaStep(name=name, batch=batch, key_heads=key_heads, heads=heads, state_dtype=dtype)
        for name, (key_heads, heads, dtype) in MODELS.items()
    ]
    return Suite(
        f"gated-delta-b{batch}", f"gated_delta_decode, batch {batch}", cases, ("decodeops", "triton")
    )


SUITES = [_suite(batch) for batch in (1, 16, 64, 256)]
