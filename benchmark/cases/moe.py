"""Routing tokens to experts, and back. Decode sizes come from L2, as the kernel before has left them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal
from decodeops import reference

TOP_K = 8
DECODE_TOKENS, PREFILL_TOKENS = (1, 16, 64), 2048


class Layer(NamedTuple):
    name: str
    experts: int
    hidden: int
    groups: int = 1  # with more, the router takes sigmoids and a bias
    top_groups: int = 1


QWEN, DEEPSEEK = Layer("Qwen3-30B", 128, 2048), Layer("DeepSeek-V3", 256, 7168, groups=8, top_groups=4)


@dataclass(frozen=True, kw_only=True)
class Routed(Case):
    layer: Layer
    tokens: int

    @property
    def pairs(self) -> int:
        return self.tokens * TOP_K

    def random_ids(self, generator: torch.Generator) -> Tensor:
        logits = normal(generator, self.tokens, self.layer.experts, dtype=torch.float32)
        return logits.topk(TOP_K).indices.int()


@dataclass(frozen=True, kw_only=True)
class Route(Routed):
    @property
    def bytes_moved(self) -> int:
        return 4 * self.tokens * self.layer.experts + 8 * self.pairs

    @property
    def options(self) -> dict[str, Any]:
        groups = {"groups": self.layer.groups, "top_groups": self.layer.top_groups}
        return {"sigmoid": self.layer.groups > 1, "renormalize": True, **groups}

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        logits = normal(generator, self.tokens, self.layer.experts, dtype=torch.float32)
        bias = 0.1 * normal(generator, self.layer.experts, dtype=torch.float32)
        return logits, bias if self.layer.groups > 1 else None

    def _by_expert(self, weights: Tensor, ids: Tensor) -> Tensor:
        return weights.new_zeros((self.tokens, self.layer.experts)).scatter(1, ids.long(), weights)

    def reference(self, inputs: tuple[Tensor, Tensor | None]) -> Tensor:
        return self._by_expert(*reference.moe_route(inputs[0], TOP_K, inputs[1], **self.options))

    def error(self, result: tuple[Tensor, Tensor], expected: Tensor) -> float:
        return super().error(self._by_expert(*result), expected)


@dataclass(frozen=True, kw_only=True)
class Align(Routed):
    """The result is the row of each pair, or with padding the pair in each row."""

    block_size: int = 1

    @property
    def bytes_moved(self) -> int:
        return 12 * self.pairs

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        return self.random_ids(generator)

    def reference(self, inputs: Tensor) -> Tensor:
        """Just the ids: an expert's pairs may come in any order, so no one result is expected."""
        return inputs

    def error(self, result: Tensor, expected: Tensor) -> float:
        """The share of the rows in use that belong to the wrong expert."""
        offsets, right, _, _ = reference.moe_align(expected, self.layer.experts, block_size=self.block_size)
        pairs = result.flatten().argsort() if self.block_size == 1 else result
        experts, used = torch.nn.functional.pad(expected.flatten(), (0, 1), value=-1), int(offsets[-1])
        return (experts[pairs[:used]] != experts[right[:used]]).float().mean().item()


class Sorted(NamedTuple):
    values: Tensor  # of the tokens, or of the experts' rows
    weights: Tensor
    ids: Tensor
    pairs: Tensor
    rows: Tensor


@dataclass(frozen=True, kw_only=True)
class Moved(Routed):
    @property
    def bytes_moved(self) -> int:
        return 2 * self.layer.hidden * (self.tokens + self.pairs)

    def sorted_inputs(self, generator: torch.Generator, value_rows: int) -> Sorted:
        ids = self.random_ids(generator)
        _, pairs, rows, _ = reference.moe_align(ids, self.layer.experts)
        weights = normal(generator, *ids.shape, dtype=torch.float32).softmax(dim=1)
        values = normal(generator, value_rows, self.layer.hidden, dtype=torch.bfloat16)
        return Sorted(values, weights, ids, pairs, rows)


@dataclass(frozen=True, kw_only=True)
class Permute(Moved):
    def make_inputs(self, generator: torch.Generator) -> Sorted:
        return self.sorted_inputs(generator, self.tokens)

    def reference(self, inputs: Sorted) -> Tensor:
        return inputs.values[inputs.pairs // TOP_K].float()


@dataclass(frozen=True, kw_only=True)
class Combine(Moved):
    def make_inputs(self, generator: torch.Generator) -> Sorted:
        return self.sorted_inputs(generator, self.pairs)

    def reference(self, inputs: Sorted) -> Tensor:
        return (inputs.values[inputs.rows] * inputs.weights[..., None]).sum(dim=1)


def _cases(
    kind: Callable[..., Routed], layers: Sequence[Layer] = (QWEN, DEEPSEEK), note: str = "", **options: Any
) -> list[Routed]:
    return [
        kind(
            name=f"{layer.name}, {tokens} tokens{note}",
            layer=layer,
            tokens=tokens,
            from_l2=tokens in DECODE_TOKENS or kind in (Route, Align),
            **options,
        )
        for layer in layers
        for tokens in (*DECODE_TOKENS, PREFILL_TOKENS)
    ]


CONTENDERS = ("decodeops", "sgl-kernel")
SUITES = [
    Suite("moe-route", f"moe_route, top {TOP_K}", _cases(Route), CONTENDERS),
    Suite(
        "moe-align",
        f"moe_align, top {TOP_K}",
        _cases(Align, [QWEN], ", blocks of 16", block_size=16) + _cases(Align, [DEEPSEEK]),
        CONTENDERS,
    ),
    Suite("moe-permute", f"moe_permute, bf16, top {TOP_K}", _cases(Permute), CONTENDERS),
    Suite("moe-combine", f"moe_combine, bf16, top {TOP_K}", _cases(Combine), CONTENDERS),
]
