"""The sampling family's results are exact."""

import torch

from decodeops import reference
from oracles.expected import Expected


def argmax(logits):
    return (Expected("ids", reference.argmax(logits.double()), torch.int32),)


ORACLES = {"argmax": argmax}
