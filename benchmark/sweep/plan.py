"""What a sweep is, and the sizes that its axes take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Arguments = dict[str, Any]
Option = Callable[[Arguments], Arguments]  # From the plain call's arguments to those that it adds or replaces


class Problem(NamedTuple):
    arguments: Arguments
    flops: int = 0
    eight_bit: bool = False  # Whether the tensor cores can do the flops at their 8-bit rate
    bytes_read: int | None = None  # Given if the op reads only a part of its arguments


class Series(NamedTuple):
    """Calls that differ in one size. The sizes that `fixed` does not name have their defaults."""

    axis: str
    sizes: Sequence[int]
    fixed: Mapping[str, int] = {}
    option: str = ""


@dataclass(frozen=True)
class Sweep:
    """`make` builds a problem on torch's default device, from sizes that it takes by the axes' names.

    The first axis is the batch. Each other axis, and each option, is tried at the batch sizes in `at`.
    """

    op: str
    make: Callable[..., Problem]
    axes: Mapping[str, Sequence[int]]
    at: Sequence[int]
    options: Mapping[str, Option] = field(default_factory=dict)
    variant: str = ""  # Tells an op's sweeps apart
    from_l2: bool = False  # For inputs that the previous kernel has just written

    @property
    def name(self) -> str:
        return f"{self.op}, {self.variant}" if self.variant else self.op

    def series(self) -> Iterator[Series]:
        batch, *others = self.axes
        yield Series(batch, sorted({*self.axes[batch], *self.at}))
        for option in self.options:
            yield Series(batch, self.at, option=option)
        for axis in others:
            yield from (Series(axis, self.axes[axis], {batch: size}) for size in self.at)

    def problem(self, series: Series, size: int) -> Problem:
        plain = self.make(**series.fixed, **{series.axis: size})
        changes = self.options[series.option](plain.arguments) if series.option else {}
        return plain._replace(arguments=plain.arguments | changes)


def counts(largest: int, smallest: int = 1) -> list[int]:
    """Each power of two, and one more, a sixteenth more and a half more.

    Tiles end at powers of two, and a wave of blocks at the number of multiprocessors, which lies between.
    """
    powers = [2**exponent for exponent in range(largest.bit_length())]
    sizes = {power + more for power in powers for more in (0, 1, power // 16, power // 2)}
    return sorted(size for size in sizes if smallest <= size <= largest)


def near(*round_sizes: int, step: int = 1) -> list[int]:
    """Each size, and three less aligned ones just above it. `step` is the least that the op allows."""
    return [size + steps * step for size in round_sizes for steps in (0, 1, 2, 8)]


def given(**arguments: Any) -> Option:
    return lambda _: arguments


def cast(dtype: Any, *names: str) -> Option:
    return lambda plain: {name: plain[name].to(dtype) for name in names}
