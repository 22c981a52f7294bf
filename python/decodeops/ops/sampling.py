"""Choosing a token from logits."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register


def argmax(logits: Tensor) -> Tensor:
    """The int32 index [...] of the largest value in each row of `logits` [..., V].

    As in `torch.argmax`, NaN counts as the largest value, and the lowest index wins a tie.
    """
    return torch.ops.decodeops.argmax.default(logits)


def _argmax_fake(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int32)


register("argmax", _argmax_fake, reference.argmax)
