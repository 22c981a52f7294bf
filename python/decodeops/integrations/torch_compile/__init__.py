"""A torch.compile back end that puts decodeops' kernels into a graph, and then hands it to Inductor.

It works on Dynamo's graph, where attention and norms still look as they were written. Inductor's caches are
keyed on the graph that it is given, so they tell a rewritten graph from a plain one unaided.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch._inductor
from torch.fx import GraphModule, Node

from decodeops.integrations.torch_compile import argmax, attention, norm
from decodeops.integrations.torch_compile._graph import KeptError, Site

__all__ = ["Backend"]

_RULES = {"flash_decode": attention.replace, "argmax": argmax.replace, "rmsnorm": norm.replace}


class Backend:
    """For `torch.compile(model, backend=Backend())`. Its `mode` and `options` go on to Inductor.

    Args:
        always: Replace wherever the meaning is the same, even on the CPU or where Inductor should be faster.

    Attributes:
        replaced: How many times each op was put in, over all the graphs compiled so far.
        kept: The same for what was left as it is, by op and reason.
    """

    def __init__(self, *, always: bool = False) -> None:
        self.always = always
        self.replaced: Counter[str] = Counter()
        self.kept: Counter[tuple[str, str]] = Counter()

    def __call__(
        self,
        module: GraphModule,
        example_inputs: list[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        replaced, kept = _rewrite(module, self.always)
        settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
        compiled = torch._inductor.compile(module, example_inputs, settings)
        # Only now, because compiling may make Dynamo trace the same code again.
        self.replaced += replaced
        self.kept += kept
        return compiled


def _rewrite(module: GraphModule, always: bool) -> tuple[Counter[str], Counter[tuple[str, str]]]:
    replaced: Counter[str] = Counter()
    kept: Counter[tuple[str, str]] = Counter()
    # From the end, so that a pattern is met at its last node, before any shorter one inside it.
    settled: set[Node] = set()
    for node in reversed(list(module.graph.nodes)):
        for op, rule in _RULES.items():
            if node in settled:
                break
            site = Site(node, always)
            try:
                if (result := rule(site)) is None:
                    continue
                site.replace_with(result)
                replaced[op] += 1
            except KeptError as reason:
                kept[op, str(reason)] += 1
            settled.update(site.nodes)
    module.recompile()
    return replaced, kept
