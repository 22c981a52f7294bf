"""Layers of routed experts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.case import Case, Suite, count, normal
from benchmark.cases.gemv import Int4, Linear, Mxfp4, Nvfp4, Unquantized, Weights
from benchmark.cases.scaled import BLOCK, E4M3, Scaled

FORMATS: dict[str, Callable[..., Linear]] = {
    "bf16": Unquantized,
    "fp8": functools.partial(Scaled, scaling="block"),
    "int4": Int4,
    "nvfp4": Nvfp4,
    "mxfp4": Mxfp4,
}
TOKENS = (1, 16, 64, 256)
REFERENCE_WEIGHTS = 2**27  # dequantised at a time


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


MODELS = {
    "Qwen3-30B-A3B": Model(128, 8, 2048, 768),
    # Its 2880 is no multiple of a block of scales. Engines pad it, so every contender gets it padded.
    "gpt-oss-20b": Model(32, 4, 2944, 2944),
    "DeepSeek-V3/8": Model(256, 8, 7168, 256),
    "Mixtral-8x7B/4": Model(8, 2, 4096, 3584),
}


def _matrices(kind: str, model: Model) -> tuple[Linear, Linear]:
    """Gate and up, and down. Each is all the experts' rows as one matrix."""
    experts, _, hidden, intermediate = model
    return FORMATS[kind](n=experts * 2 * intermediate, k=hidden), FORMATS[kind](
        n=experts * hidden, k=intermediate
    )


def _map(weights: Weights, change: Callable[[Tensor], Tensor]) -> Weights:
    scales = None if weights.scales is None else change(weights.scales)
    return Weights(change(weights.weight), scales, alpha=weights.alpha)


@functools.lru_cache(maxsize=1)
def _stacks(kind: str, model: Model, device: torch.device) -> list[Weights]:
    generator = torch.Generator(device).manual_seed(1)
    flat = [matrix.make_weights(generator) for matrix in _matrices(kind, model)]
    return [_map(weights, lambda rows: rows.unflatten(0, (model.experts, -1))) for weights in flat]


class ExpertInputs(NamedTuple):
    x: Tensor
    gate_up: Weights  # [experts, 2 * intermediate, hidden]
    down: Weights  # [experts, hidden, intermediate]
    ids: Tensor  # int32 [turns, rows, choices]. The first turn is checked; the others use other experts
    routing_weights: Any = None  # fp32 [tokens, top_k]
    x_scales: Any = None


@dataclass(frozen=True, kw_only=True)
class ExpertLayer(Case):
    """From the router's choices to the weighted sum."""

    kind: str
    model: Model
    tokens: int
    skewed: bool = False  # an expert's chance is inversely proportional to its rank, instead of equal

    @property
    def choices(self) -> Tensor:
        """[tokens, top_k]. They are drawn on the host, since they decide how many bytes move."""
        generator = torch.Generator().manual_seed(0)
        ranks = 1.0 + torch.randperm(self.model.experts, generator=generator)
        chances = 1 / ranks if self.skewed else torch.ones_like(ranks)
        return chances.expand(self.tokens, -1).multinomial(self.model.top_k, generator=generator)

    @property
    def turns(self) -> Tensor:
        """The choices, and then the same pattern on other experts, for as long as there are unused ones."""
        used, places = self.choices.unique(return_inverse=True)
        experts = torch.arange(self.model.experts)
        order = torch.cat((used, experts[~torch.isin(experts, used)]))
        return order.unfold(0, len(used), len(used))[:, places].int()

    @property
    def products(self) -> tuple[Linear, ...]:
        return _matrices(self.kind, self.model)

    @property
    def bytes_moved(self) -> int:
        all_experts = sum(matrix.weight_bytes for matrix in self.products)
        return all_experts // self.model.experts * len(self.choices.unique())

    @property
    def flops(self) -> int:
        per_expert = sum(matrix.n * matrix.k for matrix in self.products) // self.model.experts
        return 2 * self.tokens * self.model.top_k * per_expert

    @property
    def is_eight_bit(self) -> bool:
        return self.kind == "fp8"

    @property
    def shared(self) -> tuple[str, Model]:
        return self.kind, self.model

    def make_inputs(self, generator: torch.Generator) -> ExpertInputs:
        gate_up, down = _stacks(*self.shared, generator.device)
        x = normal(generator, self.tokens, self.model.hidden, dtype=torch.bfloat16)
        routing_weights = normal(generator, *self.choices.shape, dtype=torch.float32).softmax(dim=-1)
        return ExpertInputs(x, gate_up, down, self.turns.to(generator.device), routing_weights)

    def _values(self, stack: Weights, experts: slice) -> Tensor:
        return self.products[0].matrix(_map(stack, lambda tensor: tensor[experts]))

    def experts_output(self, inputs: ExpertInputs, experts: slice) -> Tensor:
        gate, up = (inputs.x.float() @ self._values(inputs.gate_up, experts).mT).chunk(2, dim=-1)
        return F.silu(gate) * up @ self._values(inputs.down, experts).mT

    def reference(self, inputs: ExpertInputs) -> Tensor:
        """Every token meets every expert, most with a weight of 0."""
        x = inputs.x.float()
        shares = x.new_zeros((self.tokens, self.model.experts))
        shares.scatter_(1, inputs.ids[0].long(), inputs.routing_weights)
        out = torch.zeros_like(x)
        step = REFERENCE_WEIGHTS // (2 * self.model.hidden * self.model.intermediate)
        for first in range(0, self.model.experts, step):
            experts = slice(first, first + step)
            out += (self.experts_output(inputs, experts) * shares.T[experts, :, None]).sum(dim=0)
        return out


@dataclass(frozen=True, kw_only=True)
class GroupedProduct(ExpertLayer):
    """A layer's first product alone, with FP8 rows that are already sorted by expert."""

    kind: str = "fp8"

    @property
    def products(self) -> tuple[Linear, ...]:
        return super().products[:1]

    def make_inputs(self, generator: torch.Generator) -> ExpertInputs:
        gate_up, down = _stacks(*self.shared, generator.device)
        rows, hidden = self.choices.numel(), self.model.hidden
        x = normal(generator, rows, hidden, dtype=torch.bfloat16).to(E4M3)
        x_scales = 1 + normal(generator, rows, hidden // BLOCK, dtype=torch.float32).abs()
        ids = self.choices.flatten().sort().values.int()[None, :, None]
        return ExpertInputs(x, gate_up, down, ids.to(generator.device), x_scales=x_scales)

    def reference(self, inputs: ExpertInputs) -> Tensor:
        x = inputs.x.float() * inputs.x_scales.repeat_interleave(BLOCK, dim=-1)
        experts, counts = (each.tolist() for each in self.choices.unique(return_counts=True))
        groups = zip(experts, x.split(counts), strict=True)
        return torch.cat([rows @ self._values(inputs.gate_up, slice(e, e + 1))[0].T for e, rows in groups])


def _layers(kind: str, title: str, peer: str) -> Suite:
    cases = [
        ExpertLayer(
            name=f"{name}, {count(tokens, 'token')}" + ", skewed" * skewed,
            column=count(tokens, "token"),
            kind=kind,
            model=model,
            tokens=tokens,
            skewed=skewed,
        )
        for name, model in MODELS.items()
        for tokens in TOKENS
        for skewed in ((False, True) if tokens > 1 else (False,))
    ]
    return Suite(f"experts-{kind}", f"Expert layer, {title}", cases, ("decodeops", peer), headline=True)


SUITES = [
    _layers("bf16", "bf16", "triton"),
    _layers("fp8", "FP8 by block", "triton"),
    _layers("int4", "INT4", "marlin"),
    _layers("nvfp4", "NVFP4", "marlin"),
    Suite(
        "experts-grouped-fp8",
        "Grouped product, FP8 x FP8",
        [
            GroupedProduct(
                name=f"Qwen3-30B-A3B, {count(tokens, 'token')}",
                column=count(tokens, "token"),
                model=MODELS["Qwen3-30B-A3B"],
                tokens=tokens,
            )
            for tokens in TOKENS
        ],
        ("decodeops", "sgl-kernel"),
    ),
]
