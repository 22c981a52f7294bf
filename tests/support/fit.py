"""Goodness of fit."""

import torch


def chi_squared_p_value(counts, expected):
    """Of Pearson's test, which needs every bin to expect more than 5."""
    assert expected.min() > 5
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2).double(), statistic / 2).item()
