"""The ops between a layer's products, in bf16 at Llama-8B's sizes. Their traffic counts writes too."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.case import Case, Suite, normal

DTYPE = torch.bfloat16
EPS = 1e-6
HIDDEN, INTERMEDIATE = 4096, 14336
Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
MAX_POSITIONS, PAGE_SIZE = 8192, 16


@dataclass(frozen=True, kw_only=True)
class Rmsnorm(Case):
    rows: int

    @property
    def bytes_moved(self) -> int:
        return (2 * self.rows + 1) * HIDDEN * DTYPE.itemsize

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        return normal(generator, self.rows, HIDDEN, dtype=DTYPE), normal(generator, HIDDEN, dtype=DTYPE)

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        x, weight = inputs
        return F.rms_norm(x.float(), (HIDDEN,), weight.float(), EPS)


@dataclass(frozen=True, kw_only=True)
class AddRmsnorm(Case):
    rows: int
    in_place: bool = True

    @property
    def bytes_moved(self) -> int:
        return (4 * self.rows + 1) * HIDDEN * DTYPE.itemsize

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        return *normal(generator, 2, self.rows, HIDDEN, dtype=DTYPE), normal(generator, HIDDEN, dtype=DTYPE)

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        x, residual, weight = (tensor.float() for tensor in inputs)
        return torch.cat((F.rms_norm(x + residual, (HIDDEN,), weight, EPS), x + residual))

    def error(self, result: tuple[Tensor, ...], expected: Tensor) -> float:
        return super().error(torch.cat(result[:2]), expected)


@dataclass(frozen=True, kw_only=True)
class Gate(Case):
    rows: int
    function: Literal["silu", "gelu", "gelu_tanh"]

    @property
    def bytes_moved(self) -> int:
        return 3 * self.rows * INTERMEDIATE * DTYPE.itemsize

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        return normal(generator, self.rows, 2 * INTERMEDIATE, dtype=DTYPE)

    def reference(self, inputs: Tensor) -> Tensor:
        gate, up = inputs.float().chunk(2, dim=-1)
        if self.function == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh" if self.function == "gelu_tanh" else "none") * up


class RopeInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos_sin: Tensor
    positions: Tensor


@dataclass(frozen=True, kw_only=True)
class Rope(Case):
    rows: int
    appends: bool = False  # to a cache of one slot for each row, in order
    in_place: bool = True

    @property
    def bytes_moved(self) -> int:
        heads = Q_HEADS + KV_HEADS * (2 if self.appends else 1)
        return self.rows * HEAD_DIM * (2 * heads * DTYPE.itemsize + 4)

    def make_inputs(self, generator: torch.Generator) -> RopeInputs:
        q, k, v = (
            normal(generator, self.rows, n, HEAD_DIM, dtype=DTYPE) for n in (Q_HEADS, KV_HEADS, KV_HEADS)
        )
        angles = normal(generator, MAX_POSITIONS, HEAD_DIM // 2, dtype=torch.float32)
        positions = torch.randperm(MAX_POSITIONS, device=generator.device, generator=generator)[: self.rows]
        return RopeInputs(q, k, v, torch.cat((angles.cos(), angles.sin()), dim=1), positions)

    def reference(self, inputs: RopeInputs) -> Tensor:
        cos, sin = inputs.cos_sin[inputs.positions, None].chunk(2, dim=-1)
        a, b = torch.cat((inputs.q, inputs.k), dim=1).float().chunk(2, dim=-1)
        turned = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
        return torch.cat((turned, inputs.v.float()), dim=1) if self.appends else turned

    def error(self, result: tuple[Tensor, ...], expected: Tensor) -> float:
        """The result is q and k, or q and the two caches."""
        written = result[: 3 if self.appends else 2]
        return super().error(torch.cat([x.view(self.rows, -1, HEAD_DIM) for x in written], dim=1), expected)


def _suite(rows: int, from_l2: bool) -> Suite:
    cases = [
        Rmsnorm(name="rmsnorm", rows=rows, from_l2=from_l2),
        AddRmsnorm(name="fused_add_rmsnorm", rows=rows, from_l2=from_l2),
        Gate(name="silu_and_mul", rows=rows, from_l2=from_l2, function="silu"),
        Gate(name="gelu_and_mul", rows=rows, from_l2=from_l2, function="gelu"),
        Gate(name="gelu_and_mul tanh", rows=rows, from_l2=from_l2, function="gelu_tanh"),
        Rope(name="rope", rows=rows, from_l2=from_l2),
        Rope(name="rope_append_kv", rows=rows, from_l2=from_l2, appends=True),
    ]
    title = f"Small ops, {rows} rows" + " from L2" * from_l2
    return Suite(f"small-ops-m{rows}", title, cases, ("decodeops", "flashinfer"))


SUITES = [_suite(16, from_l2=True), _suite(8192, from_l2=False)]
