"""The floor: an ordinary kernel that only reads as many bytes as the case must move.

For a transfer it is one contiguous copy on the same link.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmark.case import Case
from benchmark.cases.transfer import FROM_HOST, TO_HOST, Transfer
from benchmark.contenders import Call

VERSION = f"Triton {triton.__version__}"

WARPS = 8
ROW_WORDS = 4 * 32 * WARPS  # one 16-byte load for each thread
# Small blocks spread a small read over the GPU, and large ones keep more of a large read in flight.
ROWS_PER_BLOCK = (1, 4, 8)


@triton.jit
def _read_kernel(words, count, rows: tl.constexpr, columns: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    column = tl.arange(0, columns)[None, :]
    offsets = row * columns + column
    least = tl.min(tl.load(words + offsets, mask=offsets < count, other=0), axis=0, keep_dims=True)
    # No word is negative, so nothing is stored, but the compiler has to keep the loads.
    tl.store(words + column, least, mask=least < 0)


def _read(rows: int, words: Tensor) -> Tensor:
    blocks = triton.cdiv(len(words), rows * ROW_WORDS)
    _read_kernel[(blocks,)](words, len(words), rows, ROW_WORDS, num_warps=WARPS)
    return words


def _random_words(size: int) -> Tensor:
    count = 16 * triton.cdiv(size, 64)  # Triton vectorises the loads if it sees a multiple of 16
    return torch.randint(0, 2**31 - 1, (count,), dtype=torch.int32, device="cuda")


def _copy(case: Transfer) -> Call:
    words = _random_words(case.payload_bytes)
    other = words.cpu().pin_memory() if case.link in (TO_HOST, FROM_HOST) else words.clone()
    if case.link == TO_HOST:
        return Call(lambda words: other.copy_(words, non_blocking=True), (words,))
    return Call(lambda words: words.copy_(other, non_blocking=True), (words,))


def read(case: Case, inputs: Any) -> Iterator[Call]:
    if isinstance(case, Transfer):
        yield _copy(case)
        return
    words = _random_words(case.bytes_moved)
    for rows in ROWS_PER_BLOCK:
        yield Call(partial(_read, rows), (words,), setting=f"{4 * rows * ROW_WORDS} bytes a block")


def warm_up(cases: Sequence[Case], make_inputs: Callable[[Case], Any]) -> None:
    for rows in ROWS_PER_BLOCK:
        _read(rows, _random_words(4 * ROW_WORDS))
