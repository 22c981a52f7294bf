"""What a benchmark case is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmark import bound


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    name: str = ""
    column: str = ""  # of the summary, such as "16 rows", which averages the cases that share it
    from_l2: bool = False  # reuse one input set, as for a tensor that the previous kernel has just written
    host_time: bool = False  # time the eager call on the host, not the kernels
    in_place: bool = False  # calls change their arguments, so only a first one can be checked
    copy_engine: bool = False  # cannot be captured, so eager calls are timed until the GPU has finished them

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """The memory traffic that no implementation can avoid."""

    @property
    def flops(self) -> int:
        """The arithmetic, where there can be enough of it to outlast the traffic."""
        return 0

    @property
    def is_eight_bit(self) -> bool:
        """Whether the arithmetic can run on the tensor cores for FP8 or INT8."""
        return False

    @property
    def bound_microseconds(self) -> float | None:
        return None if self.host_time else bound.microseconds(self.bytes_moved, self.flops, self.is_eight_bit)

    @property
    def parts(self) -> Sequence["Case"]:
        """The calls that are made in turn, and whose times add up. Adapters see one part at a time."""
        return (self,)

    @property
    def shared(self) -> Hashable:
        """Equal among the cases that have the same weights, and so mostly the same kernels."""
        return self

    @abstractmethod
    def make_inputs(self, generator: torch.Generator) -> Any:
        """Random inputs on the generator's device."""

    @abstractmethod
    def reference(self, inputs: Any) -> Tensor:
        """The expected result, computed in fp32 by plain PyTorch."""

    def error(self, result: Any, expected: Tensor) -> float:
        """The relative error of the worst row, so that one wrong head or request cannot hide."""
        difference = result.reshape(expected.shape).float() - expected
        return (difference.norm(dim=-1) / expected.norm(dim=-1)).max().item()


@dataclass(frozen=True)
class Suite:
    """Cases that are summarised together, and who runs them."""

    name: str
    title: str
    cases: Sequence[Case]
    contenders: Sequence[str]
    headline: bool = False  # shown in the README and the chart
    variant_of: str | None = None  # the plain suite, whose times this one's are divided by


@dataclass(frozen=True)
class Family:
    """Suites that are run by one name, and stored in one file."""

    title: str
    suites: Sequence[Suite]


def normal(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=generator.device, generator=generator)


def integers(generator: torch.Generator, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype, device=generator.device, generator=generator)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
