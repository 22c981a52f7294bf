"""Keeps torch from reusing pinned memory that a queued kernel or copy has yet to touch."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

# For each storage, the streams and addresses that have been recorded. A resized storage has a new address.
_recorded: WeakKeyDictionary[torch.UntypedStorage, set[tuple[torch.Stream, int]]] = WeakKeyDictionary()


def record_host_tensors(tensors: Iterable[Tensor], gpu: torch.device) -> None:
    """Does for pinned tensors what `Tensor.record_stream` does for those on a GPU, with the current stream.

    When a pinned block is freed, torch holds it back until every stream that ever copied it asynchronously
    has caught up. Such a copy is the only way to name a stream, so this makes one, of a single element.
    """
    stream = torch.accelerator.current_stream(gpu.index)
    for tensor in tensors:
        storage = tensor.untyped_storage()
        use = stream, storage.data_ptr()
        if use not in _recorded.get(storage, ()) and tensor.numel() > 0 and tensor.is_pinned():
            tensor.detach().as_strided((1,), (1,)).view(torch.uint8).to(gpu, non_blocking=True)
            _recorded.setdefault(storage, set()).add(use)
