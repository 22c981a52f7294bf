"""How much memory a call takes."""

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
    return sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())
