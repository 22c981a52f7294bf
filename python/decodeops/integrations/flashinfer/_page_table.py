"""FlashInfer's page table in the form that `gqa_paged_decode` takes, and its buffers for CUDA graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class PageTable(NamedTuple):
    indptr: Tensor
    indices: Tensor
    lengths: Tensor


class GraphBuffers:
    """A page table whose addresses outlast its contents."""

    def __init__(self, device: torch.device, *buffers: Tensor | None) -> None:
        def checked(name: str, buffer: Tensor | None) -> Tensor:
            if buffer is None or buffer.device != device:
                got = None if buffer is None else f"one on {buffer.device}"
                raise ValueError(f"with use_cuda_graph, {name} must be a tensor on {device}, got {got}")
            return buffer

        names = [f"paged_kv_{part}_buffer" for part in ("indptr", "indices", "last_page_len")]
        indptr, indices, self._last_page_len = map(checked, names, buffers)
        self._requests = check_page_table(indptr, indices, self._last_page_len, names)
        self._table = PageTable(indptr, indices, torch.zeros_like(self._last_page_len))
        self._q_len: int | None = None
        self._q_indptr: Tensor | None = None

    def fill(
        self, table: PageTable, last_page_len: Tensor, q_len: int, non_blocking: bool
    ) -> tuple[PageTable, Tensor | None]:
        """Copies a plan's table in, and returns the lasting table and `q_indptr`."""
        indptr, indices, lengths = self._table
        if len(last_page_len) != self._requests:
            raise ValueError(
                f"last_page_len must have the buffers' {self._requests} requests, got {len(last_page_len)}"
            )
        if len(table.indices) > len(indices):
            raise ValueError(
                f"indices must fit the buffer's {len(indices)} entries, got {len(table.indices)}"
            )
        if self._q_len not in (None, q_len):
            raise ValueError(
                f"with use_cuda_graph, q_len_per_req must be {self._q_len} as planned, got {q_len}"
            )
        if self._q_len is None:
            self._q_len, self._q_indptr = q_len, uniform_q_indptr(self._requests, q_len, indptr.device)

        indptr.copy_(table.indptr, non_blocking)
        lengths.copy_(table.lengths, non_blocking)
        self._last_page_len.copy_(last_page_len, non_blocking)
        # FlashInfer's callers may overwrite host indices as soon as `plan` returns.
        indices[: len(table.indices)].copy_(table.indices, non_blocking and table.indices.is_cuda)
        return self._table, self._q_indptr


def check_page_table(
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    names: Sequence[str] = ("indptr", "indices", "last_page_len"),
) -> int:
    """Returns the number of requests."""
    for name, part in zip(names, (indptr, indices, last_page_len), strict=True):
        if part.dim() != 1 or part.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be an int32 or int64 vector, got {part.dtype} {list(part.shape)}")
    requests = len(last_page_len)
    if len(indptr) != requests + 1:
        raise ValueError(
            f"{names[0]} must have one entry more than {names[2]}'s {requests}, got {len(indptr)}"
        )
    return requests


def request_lengths(indptr: Tensor, last_page_len: Tensor, page_size: int) -> Tensor:
    """A request without pages, which pads a batch, is empty whatever its `last_page_len` says."""
    pages = indptr.diff()
    return ((pages - 1) * page_size + last_page_len).masked_fill_(pages == 0, 0)


def uniform_q_indptr(requests: int, q_len: int, device: torch.device) -> Tensor | None:
    return None if q_len == 1 else torch.arange(0, requests * q_len + 1, q_len, device=device)
