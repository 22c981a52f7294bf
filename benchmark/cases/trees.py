"""The ops of tree speculation. Their inputs have just been written, so they come from L2."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark.case import Case, Suite, integers, normal
from benchmark.cases.sampling import VOCABULARY
from decodeops import reference

PREFIX = 2048


class Shape(NamedTuple):
    nodes: int
    top_k: int
    steps: int


class Search(NamedTuple):
    parent_list: Tensor
    selected_index: Tensor
    seq_lens: Tensor


@dataclass(frozen=True, kw_only=True)
class TreeCase(Case):
    batch: int
    shape: Shape
    from_l2: bool = True
    in_place: bool = True  # as the peer's ops are

    def search(self, generator: torch.Generator) -> Search:
        """The best drafts of a beam search on random scores, after prefixes of about PREFIX tokens."""
        nodes, top_k, steps = self.shape

        def chances(*shape: int) -> Tensor:
            return 0.9 * normal(generator, *shape, top_k, dtype=torch.float64).softmax(dim=-1)

        beam = chances(self.batch)
        scores, parents = [beam], [torch.arange(-1, top_k, device=beam.device).expand(self.batch, -1)]
        for step in range(steps - 1):
            scores.append((beam[..., None] * chances(self.batch, top_k)).flatten(1))
            beam, kept = scores[-1].topk(top_k)
            parents.append(top_k + step * top_k**2 + kept)
        selected = torch.cat(scores, dim=1).topk(nodes - 1).indices.sort().values
        lengths = integers(generator, PREFIX // 2, 3 * PREFIX // 2, self.batch, dtype=torch.int64)
        return Search(torch.cat(parents[:-1], dim=1), selected, lengths)

    def error(self, result: Any, expected: Tensor) -> float:
        return float(not torch.equal(_flat(result), expected))


def _flat(results: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([result.flatten().int() for result in results])


@dataclass(frozen=True, kw_only=True)
class BuildTree(TreeCase):
    full: bool = False

    @property
    def bytes_moved(self) -> int:
        return self.batch * self.shape.nodes * (40 + self.shape.nodes + PREFIX * self.full)

    def full_mask_size(self, inputs: Search) -> int | None:
        return self.shape.nodes * int((inputs.seq_lens + self.shape.nodes).sum()) if self.full else None

    def make_inputs(self, generator: torch.Generator) -> Search:
        return self.search(generator)

    def reference(self, inputs: Search) -> Tensor:
        return _flat(
            reference.build_tree(*inputs, self.shape.top_k, full_mask_size=self.full_mask_size(inputs))
        )


@dataclass(frozen=True, kw_only=True)
class VerifyGreedy(TreeCase):
    @property
    def bytes_moved(self) -> int:
        return 36 * self.batch * self.shape.nodes

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        """The target agrees with a node's first child 7 times in 10."""
        *_, next_token, next_sibling = reference.build_tree(*self.search(generator), self.shape.top_k)
        tokens = torch.randperm(VOCABULARY, device=generator.device, generator=generator)
        candidates, others = tokens[: 2 * next_token.numel()].view(2, *next_token.shape)
        agrees = (next_token >= 0) & (integers(generator, 0, 10, *next_token.shape, dtype=torch.int64) < 7)
        return (
            candidates,
            next_token,
            next_sibling,
            candidates.gather(1, next_token.clamp(min=0)).where(agrees, others),
        )

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        candidates, next_token, next_sibling, target = inputs
        return _flat(
            reference.verify_tree_greedy(candidates, next_token, next_sibling, target, self.shape.steps)
        )


@dataclass(frozen=True, kw_only=True)
class VerifySampling(VerifyGreedy):
    @property
    def bytes_moved(self) -> int:
        return 4 * self.batch * VOCABULARY

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        """The greedy target's token has probability 0.8."""
        *tree, likely = super().make_inputs(generator)
        probs = 0.2 * normal(generator, *likely.shape, VOCABULARY, dtype=torch.float32).softmax(dim=-1)
        probs.scatter_add_(2, likely[..., None], torch.full_like(probs[..., :1], 0.8))
        return *tree, probs, *integers(generator, 0, 2**40, 2, self.batch, dtype=torch.int64)

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        candidates, next_token, next_sibling, probs, seeds, offsets = inputs
        tree = candidates, next_token, next_sibling
        return _flat(reference.verify_tree_sampling(*tree, probs, seeds, offsets, self.shape.steps)[1:])

    def error(self, result: Any, expected: Tensor) -> float:
        """Only the path: the peer's fp32 sums may move the last token to a neighbour."""
        return super().error(result[1:], expected)


@dataclass(frozen=True, kw_only=True)
class Packbits(TreeCase):
    """A full mask, with a segment for each request."""

    @property
    def bytes_moved(self) -> int:
        return self.batch * self.shape.nodes * (PREFIX + self.shape.nodes) * 9 // 8

    def make_inputs(self, generator: torch.Generator) -> tuple[Tensor, ...]:
        bits = self.shape.nodes * (self.search(generator).seq_lens + self.shape.nodes)
        x_indptr, out_indptr = (F.pad(sizes.cumsum(0), (1, 0)).int() for sizes in (bits, (bits + 7) // 8))
        x = integers(generator, 0, 2, int(x_indptr[-1]), dtype=torch.bool)
        return x.new_zeros(int(out_indptr[-1]), dtype=torch.uint8), x, x_indptr, out_indptr

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        y = inputs[0].clone()
        reference.segment_packbits(y, *inputs[1:])
        return y.int()

    def error(self, result: Any, expected: Tensor) -> float:
        return super().error(result[:1], expected)


def _suite(batch: int, shape: Shape) -> Suite:
    size: dict[str, Any] = {"batch": batch, "shape": shape}
    cases = [
        BuildTree(name="build_tree", **size),
        BuildTree(name="build_tree, full mask", full=True, **size),
        VerifyGreedy(name="verify_tree_greedy", **size),
        VerifySampling(name="verify_tree_sampling", **size),
        Packbits(name="segment_packbits", **size),
    ]
    title = f"Trees, {batch} of {shape.nodes} nodes"
    return Suite(f"trees-{batch}x{shape.nodes}", title, cases, ("decodeops", "sgl-kernel"))


SUITES = [_suite(1, Shape(4, 1, 3)), _suite(1, Shape(64, 8, 5)), _suite(64, Shape(8, 4, 3))]
