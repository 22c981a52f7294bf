"""What an op may ask of its arguments' memory, and may do to it."""

import torch

from support.registry import written
from support.tensors import bits, storage_bytes, tensors_in


def is_resident(op, name):
    """Whether it is a cache or a weight: never copied, so its rows must be dense and aligned."""
    if name == "weight":
        return not op.endswith("rmsnorm")
    if name == "weights":
        return op == "decoder_layers"
    return name in (
        "k_cache",
        "v_cache",
        "k_caches",
        "v_caches",
        "cache",
        "latent_cache",
        "rope_cache",
        "dst",
        "src",
        "state",
        "past_state",
        "buffers",
    ) or (op.startswith("flash_decode") and name in ("k", "v"))


def assert_only_results_written(op, args, before):
    """No byte behind an argument differs from its copy in `before`, but inside the written tensors."""
    for name in written(op):
        for now, then in zip(tensors_in(args.get(name)), tensors_in(before.get(name)), strict=True):
            bits(then).copy_(bits(now))
    for name in args:
        for now, then in zip(tensors_in(args[name]), tensors_in(before[name]), strict=True):
            assert torch.equal(storage_bytes(now).cpu(), storage_bytes(then)), name
