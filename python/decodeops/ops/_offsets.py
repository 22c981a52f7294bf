"""Makes torch.compile tell apart written inputs that differ only in where they lie in their buffer.

torch replaces inputs that interleave, such as the K and V of one pool, by their buffer, and takes them from
it again at the offsets of the call that it traced. Neither its guards nor the key of its cache hold those
offsets, so a function that is called for each layer of one buffer would write the same layer every time.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses import FakeTensor


def specialise_on_offsets(written: list[Tensor]) -> None:
    """Takes the fake tensors that an op writes. While Dynamo traces the op, it ties the graph to them."""
    if TracingContext.try_get() is None:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard  # Here, since they import the compiler
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch._dynamo.utils import get_current_node

    if (node := get_current_node()) is None:
        return
    for view in _merged_inputs(written):
        if isinstance(offset := view.fake.storage_offset(), int):  # A symbolic one is an input of the graph
            source = TensorPropertySource(view.source, TensorProperty.STORAGE_OFFSET)
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
            with node.graph.inserting_before(node):  # It computes nothing, but enters the cache's key
                node.graph.call_function(operator.index, (offset,))


def _merged_inputs(written: list[Tensor]) -> list[Any]:
    """Dynamo's records of the graph's inputs that torch will replace by the buffer of a written tensor."""
    shape_env: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    storages = {tensor.untyped_storage() for tensor in written}
    by_storage: dict[torch.UntypedStorage, dict[int, Any]] = {}
    for record in shape_env.tracked_fakes or ():
        fake, is_buffer = record.fake, getattr(record.source, "member", None) == "_base"  # Not an input
        is_strided = isinstance(fake, FakeTensor) and fake.layout == torch.strided
        if is_strided and not is_buffer and fake.untyped_storage() in storages:
            by_storage.setdefault(fake.untyped_storage(), {})[id(fake)] = record

    merged: list[Any] = []
    for records in by_storage.values():
        fakes = [record.fake for record in records.values()]
        with shape_env.suppress_guards():
            if len(fakes) > 1 and torch._C._dynamo.guards.compute_overlapping_tensors(fakes, symbolic=True):
                merged += records.values()
    return merged
