"""Choosing a token from logits."""

import torch
from torch import Tensor


def argmax(logits: Tensor) -> Tensor:
    """The index of each row's first NaN, or else of the first of its largest values."""
    return logits.argmax(dim=-1).to(torch.int32).contiguous()
