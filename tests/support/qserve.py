"""Random weights in QServe's layouts, placed index by index."""

import torch

from support.tensors import F16


def _stored_codes(codes):
    n, k = torch.meshgrid(*map(torch.arange, codes.shape), indexing="ij")
    tile, lane = n // 32 * (codes.shape[1] // 32) + k // 32, n % 8 * 4 + k % 16 // 4
    byte = 512 * tile + 16 * lane + k % 32 // 16 * 8 + n % 16 // 8 * 4 + k % 4
    stored = torch.zeros(codes.numel() // 2, dtype=torch.int64)
    stored.index_add_(0, byte.flatten(), (codes << n % 32 // 16 * 4).flatten())
    return stored.to(torch.int8).view(len(codes), -1)


def _stored_groups(values):
    n = torch.arange(len(values))
    stored = torch.empty_like(values)
    stored[n // 32 * 32 + n % 8 * 4 + n % 32 // 8] = values
    return stored.T.contiguous().to(torch.int8)


def per_channel(random, n, k):
    """The stored tensors by name, and the matrix that they stand for."""
    codes, zeros = random.integers((n, k), 0, 16), random.integers((n,), 0, 16)
    scales = random.uniform((n,), 0.001, 0.004, F16)
    stored = {"kernel": _stored_codes(codes), "wscales": scales, "w_szs": zeros * scales}
    return stored, (codes - zeros[:, None]) * scales.double()[:, None]


def per_group(random, n, k):
    """The same. Every value fits int8, though a zero point times its step need not."""
    groups = (n, k // 128, 1)
    zeros, steps = random.integers(groups, -2, 16), random.integers(groups, 1, 17)
    reach = 127 // steps
    codes = random.integers((n, k // 128, 128), 0, 16).clamp(zeros - reach, zeros + reach)
    scales = random.uniform((n,), 0.0001, 0.0004, F16)
    stored = {
        "kernel": _stored_codes(codes.flatten(1)),
        "zeros": _stored_groups((-zeros * steps)[..., 0]),
        "scales_i8": _stored_groups(steps[..., 0]),
        "wscales": scales,
    }
    return stored, ((codes - zeros) * steps).flatten(1) * scales.double()[:, None]
