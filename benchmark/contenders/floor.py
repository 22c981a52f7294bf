"""The floor: an ordinary kernel that only reads as many bytes as the case must move."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmark.case import Case
from benchmark.contenders import Call

VERSION = f"Triton {triton.__version__}"

# (words, warps) of a block: small blocks spread a small read over the GPU, large ones keep more in flight.
BLOCK_SHAPES = ((1024, 4), (4096, 8), (8192, 8))


@triton.jit
def _read_kernel(words, count, block: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(words + offsets, mask=offsets < count, other=0)
    # No word is negative, so nothing is stored, but the compiler has to keep the loads.
    tl.store(words + offsets, values + 1, mask=values < 0)


def _read(block: int, warps: int, words: Tensor) -> Tensor:
    _read_kernel[(triton.cdiv(len(words), block),)](words, len(words), block, num_warps=warps)
    return words


def _random_words(size: int) -> Tensor:
    count = 16 * triton.cdiv(size, 64)  # Triton vectorises the loads if it sees a multiple of 16
    return torch.randint(0, 2**31 - 1, (count,), dtype=torch.int32, device="cuda")


def read(case: Case, inputs: Any) -> Iterator[Call]:
    words = _random_words(case.bytes_moved)
    for block, warps in BLOCK_SHAPES:
        yield Call(partial(_read, block, warps), (words,), setting=f"{4 * block} bytes a block")


def warm_up(cases: Sequence[Case], make_inputs: Callable[[Case], Any]) -> None:
    for block, warps in BLOCK_SHAPES:
        _read(block, warps, _random_words(1024))
