"""A kernel that is as unkind to its successor as dependent launch allows. Needs Triton and sm_90."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit(do_not_specialize=["size"])
def _late_copy(target, source, size):
    gdc_launch_dependents()
    start = globaltimer()
    now = start
    while now - start < 100_000:
        now = globaltimer()
    for first in range(0, size, 4096):
        offsets = first + tl.arange(0, 4096)
        tl.store(target + offsets, tl.load(source + offsets, offsets < size), offsets < size)


def late_copy(target, source):
    """Lets the next kernel start, waits 100 us, and only then copies the bytes."""
    torch.cuda._sleep(2_000_000)  # Holds the GPU until the host has queued the next kernel as well
    _late_copy[(1,)](target, source, target.numel())
