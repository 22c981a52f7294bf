"""How much memory a call takes."""

import ctypes

import pytest
import torch
from torch.profiler import ProfilerActivity, profile


def bytes_allocated(device, function):
    """An upper bound on how far a call raises the peak of torch's allocator."""
    if device == "cuda":
        counter = "requested_bytes.all.allocated"
        before = torch.cuda.memory_stats()[counter]
        function()
        return torch.cuda.memory_stats()[counter] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    # The raw events, since an op's own figure is net of what it freed.
    return sum(max(event.nbytes(), 0) for event in trace.profiler.kineto_results.events())


def heap_bytes():
    """The bytes that malloc has handed out and not had back."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    libc.mallinfo2.restype = Info
    counts = libc.mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks: mapped blocks, and those in the arenas
