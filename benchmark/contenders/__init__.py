"""Who is timed, and the interface of their adapters.

Each library has a module here, which only that library's worker imports. It holds:

- `VERSION`;
- per contender, a generator `(case, inputs) -> Iterator[Call]`. It does whatever a server does once, such as
  planning or repacking, and yields one call for each setting worth trying. The fastest counts.

A module `<library>_<name>` takes over the generators for the cases in `benchmark/cases/<name>.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

# Relative errors. A rounding to bf16 costs about 0.002, and some peers round many partial sums that way.
# Each rounding of an operand to e4m3 costs about 0.03, and rounding normal values to NVFP4 0.095.
TOLERANCE = 0.02
FP8_X_TOLERANCE = 0.04
FP8_MATH_TOLERANCE = 0.1
FP4_ROUNDING_TOLERANCE = 0.11


class RefusedError(Exception):
    """The contender does not support the case."""

    status = "refused"


class NotBuiltError(RefusedError):
    """The contender would have to compile a module, and has been told not to."""

    status = "not built"


@dataclass(frozen=True)
class Call:
    run: Callable[..., Any]
    arguments: Sequence[Tensor | None]  # copied once for each input set; what `run` closes over is shared
    setting: str = ""
    tolerance: float = TOLERANCE
    # Pairs of a tensor and the values that it holds only while the graph is being captured.
    stand_ins: Sequence[tuple[Tensor, Tensor]] = ()
    # Given if a call reads only a part of its arguments, so that it takes more copies to outgrow L2.
    bytes_read: int | None = None
    # More arguments to rotate through, which read other parts of the same tensors, and so save copies.
    alternatives: Sequence[Sequence[Tensor | None]] = ()


def returning_arguments(run: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """Gives an op that works in place a result to check."""

    def wrapped(*arguments: Tensor) -> tuple[Tensor, ...]:
        run(*arguments)
        return arguments

    return wrapped


def returning(result: Tensor, run: Callable[..., Any]) -> Callable[..., Tensor]:
    """The same for an op that writes to a tensor which must not be copied, such as a pinned one."""

    def wrapped(*arguments: Tensor) -> Tensor:
        run(*arguments)
        return result

    return wrapped


class Contender(NamedTuple):
    library: str
    adapter: str
    compiles: bool = False  # for each shape, into a cache on disk, which several processes can fill at once
    is_ptx: bool = False  # the driver compiles it for each weight format, into such a cache


CONTENDERS = {
    "decodeops": Contender("decodeops", "default"),
    "flashinfer": Contender("flashinfer", "default"),
    "xqa": Contender("flashinfer", "xqa"),
    "fa3": Contender("vllm", "fa3"),
    "flashmla": Contender("vllm", "flashmla"),
    "marlin": Contender("vllm", "marlin", is_ptx=True),
    "machete": Contender("vllm", "machete"),
    "cutlass": Contender("vllm", "cutlass"),
    "deepgemm": Contender("vllm", "deepgemm", compiles=True),
    "triton": Contender("vllm", "triton", compiles=True),
    "humming": Contender("humming", "default", compiles=True),
    "sgl-kernel": Contender("sglang", "default"),
    "cublas": Contender("torch", "cublas"),
    "cudnn": Contender("torch", "cudnn"),
    "sdpa": Contender("torch", "sdpa"),
    "torch": Contender("torch", "builtin"),
}
