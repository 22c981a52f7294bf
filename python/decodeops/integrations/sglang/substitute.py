"""Runs a back end's own `forward_decode` or `forward_extend` with another kernel at its end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from decodeops.integrations._fallback import first_set_option, log_fallback

Forward = Callable[..., Tensor]


class Declined(Exception):
    """Names what our kernel does not support in a call."""


class Query:
    """A layer's query, and the blanks that the back end gets in its place.

    A back end copies a strided query and rounds it to an FP8 cache's dtype, or for MLA converts the whole
    cache to the query's. Our kernels need none of that, and a dense blank of the cache's dtype skips it all.
    """

    def __init__(self, parts: list[Tensor], heads: int, cache_dtype: torch.dtype) -> None:
        self._parts = [part.reshape(len(part), heads, -1) for part in parts]
        self.blanks = [part.new_empty(part.shape, dtype=cache_dtype) for part in parts]
        self.is_claimed = False

    def claim(self, *given: Tensor) -> list[Tensor]:
        """The real parts, as [tokens, heads, size], for the views of the blanks that a kernel was given."""
        storages = [blank.untyped_storage().data_ptr() for blank in self.blanks]
        shape = self._parts[0].shape[:2]
        if any(x.untyped_storage().data_ptr() not in storages or x.shape[:-1] != shape for x in given):
            raise Declined("a query that the back end changes")
        self.is_claimed = True
        return self._parts


def with_kernel(
    stock: Forward, cache_dtype: torch.dtype, install: Callable[[Any, Query], AbstractContextManager[None]]
) -> Forward:
    """`install` puts our kernel in place for a layer's query. That kernel may raise Declined."""

    @torch.compiler.disable
    def forward(
        q: Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **options: Any
    ) -> Tensor:
        reason = first_set_option(options, ("q_rope", "k_rope", "sinks"))
        if reason:
            reason = f"the option {reason}"
        elif len(q):
            has_rope = options.get("q_rope") is not None
            query = Query([q, options["q_rope"]] if has_rope else [q], layer.tp_q_head_num, cache_dtype)
            blanked = options | {"q_rope": query.blanks[1]} if has_rope else options
            try:
                with install(layer, query):
                    out = stock(query.blanks[0], k, v, layer, forward_batch, save_kv_cache, **blanked)
                if query.is_claimed:
                    return out
                reason = "a layer with a kernel of its own"
            except Declined as feature:
                reason = str(feature)
            save_kv_cache = False  # It is written, and a second write would scale k and v again
        if reason:
            log_fallback("attention", f"{reason} is not supported")
        return stock(q, k, v, layer, forward_batch, save_kv_cache, **options)

    return forward
