"""Makes transformers' own mask, and notes on it which keys it leaves, in the terms of our ops.

The note is an attribute of the tensor. A model that changes the mask makes a new tensor, which has none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from decodeops.integrations.transformers.families import richest_backend

_WINDOWED = masking_utils.sliding_window_causal_mask_function(1).__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__


class Causal(NamedTuple):
    """Causal attention over one run of each row's keys, by `flash_decode`'s arguments."""

    seq_lens: Tensor
    seq_starts: Tensor | None
    window: int | None


class Listed(NamedTuple):
    """Any keys, for one query token a row."""

    seq_lens: Tensor
    slots: Tensor  # [B, S], which begin with those of the visible keys


def make_mask(**arguments: Any) -> Tensor | None:
    """Takes the keywords of `masking_utils.sdpa_mask`, and `config`."""
    config_type = type(arguments.get("config"))
    backend = richest_backend(config_type.__module__, config_type.__name__)
    make: Callable[..., Any] = masking_utils.sdpa_mask if backend == "sdpa" else masking_utils.eager_mask
    mask = make(**arguments)
    if mask is None or backend == "eager":
        return mask
    mask = mask.contiguous()  # Or `generate` would copy it
    keys: Causal | Listed | None = _as_causal(mask, **arguments)
    if keys is None and mask.shape[1:3] == (1, 1):
        is_visible = (mask if mask.dtype == torch.bool else mask == 0)[:, 0, 0].int()
        keys = Listed(is_visible.sum(dim=1), is_visible.argsort(dim=1, descending=True, stable=True))
    mask.decodeops_keys = keys
    return mask


def _as_causal(
    mask: Tensor,
    *,
    q_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **others: Any,
) -> Causal | None:
    window = None
    if mask_function is not masking_utils.causal_mask_function:
        window = None if torch.compiler.is_compiling() else _window_of(mask_function)
        if window is None:
            return None
    end, starts = q_offset + q_length, None
    if attention_mask is not None:
        if is_tracing(attention_mask):  # Only its values tell whether all padding is on the left
            return None
        end = int(end)
        is_token = attention_mask[:, kv_offset:end]
        if is_token.shape != (len(mask), end - kv_offset):
            return None
        if not is_token.all():
            if (is_token[:, :-1] > is_token[:, 1:]).any():
                return None
            starts = (~is_token).sum(dim=1)
    length = end - kv_offset
    if isinstance(length, Tensor):
        return Causal(length.repeat(len(mask)), starts, window)
    if length > mask.shape[3]:
        return None
    return Causal(torch.full((len(mask),), length, device=mask.device), starts, window)


def _window_of(mask_function: Any) -> int | None:
    """The size that `sliding_window_causal_mask_function` was given, if it made this function."""
    if getattr(mask_function, "__code__", None) is not _WINDOWED:
        return None
    match mask_function.__closure__[0].cell_contents:
        case (overlay, masking_utils.causal_mask_function) if getattr(overlay, "__code__", None) is _WINDOW:
            return overlay.__closure__[0].cell_contents
    return None
