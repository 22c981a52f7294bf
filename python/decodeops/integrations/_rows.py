"""The rows of an engine's batch that go to `gqa_paged_decode`, and the caches that they read."""

from typing import NamedTuple

from torch import Tensor


class Cache(NamedTuple):
    """A layer's. The scales are those of an FP8 cache."""

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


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
