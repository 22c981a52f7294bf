"""The table of cosines and sines that `rope` reads, with the scalings that lengthen a model's context."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    """A scaling slows the rotation of some pairs of dimensions by `factor`.

    "linear" slows them all. "llama3" and "yarn" count a pair's turns over the original context: they slow
    it in full below `turns[0]`, not at all above `turns[1]`, and in part between.
    """

    theta: float = 10000.0
    scaling: Literal["linear", "llama3", "yarn"] | None = None
    factor: float = 1.0
    original_positions: int = 0
    turns: tuple[float, float] = (0.0, 0.0)
    amplitude: float = 1.0
    truncate: bool = True  # Whether YaRN's ramp starts and ends at whole pairs

    def table(self, positions: int, head_size: int) -> Tensor:
        """fp32 [positions, head_size] on the CPU: cosines, then sines."""
        # In fp32, an angle at position 100,000 would be off by more than a bf16 ulp of its sine.
        pairs = torch.arange(head_size // 2, dtype=torch.float64, device="cpu")
        frequencies = self.theta ** (-pairs / len(pairs))
        frequencies = frequencies.lerp(frequencies / self.factor, self._slowing(pairs, frequencies))
        angles = torch.arange(positions, dtype=torch.float64, device="cpu").outer(frequencies)
        return (self.amplitude * torch.cat([angles.cos(), angles.sin()], dim=1)).float()

    def _slowing(self, pairs: Tensor, frequencies: Tensor) -> Tensor:
        """From 0 to 1 for each pair."""
        few, many = self.turns
        fastest_turns = self.original_positions / math.tau
        if self.scaling == "llama3":  # Linear in the number of turns
            return ((many - fastest_turns * frequencies) / (many - few)).clamp(0, 1)
        if self.scaling == "yarn":  # Linear in the pair's index
            first, last = (len(pairs) * math.log(fastest_turns / each, self.theta) for each in (many, few))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
            return ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
        return torch.ones_like(pairs)
