"""CUDA graphs for tests."""

import torch


def capture(function):
    """Also shows that a call stays on the current stream and never syncs: either would fail the capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results
