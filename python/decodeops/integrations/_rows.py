"""The rows of an engine's batch that go to `gqa_paged_decode`."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from decodeops.reference.attention import MAX_QUERY_TOKENS


class Rows(NamedTuple):
    """Requests that own the batch's first `tokens` query tokens."""

    tokens: int
    table: Tensor
    seq_lens: Tensor
    q_indptr: Tensor | None  # None if token b is request b's
    max_q_len: int


def leading_rows(
    requests: int, tokens: int, table: Tensor, seq_lens: Tensor, q_indptr: Tensor, max_q_len: int
) -> Rows:
    """Views of the engine's own buffers, so a graph that captures them follows what it writes there."""
    is_plain = max_q_len == 1 and tokens == requests
    starts = None if is_plain else q_indptr[: requests + 1]
    return Rows(tokens, table[:requests], seq_lens[:requests], starts, max_q_len)


def rows_in_pieces(tokens: int, table: Tensor, seq_lens: Tensor, host_q_indptr: list[int]) -> Rows:
    """The whole batch, with each long query cut into requests that the op takes.

    A piece is its request as it stood when the piece's last token had been appended.
    """
    pieces = [
        (request, start, max(end - start - MAX_QUERY_TOKENS, 0))
        for request, (first, end) in enumerate(pairwise(host_q_indptr))
        for start in range(first, end, MAX_QUERY_TOKENS)
    ]
    columns = torch.tensor([*pieces, (0, host_q_indptr[-1], 0)]).T.contiguous()
    owners, q_indptr, later_tokens = columns.to(table.device)
    lengths = seq_lens[owners[:-1]] - later_tokens[:-1]
    return Rows(tokens, table[owners[:-1]], lengths, q_indptr, MAX_QUERY_TOKENS)
