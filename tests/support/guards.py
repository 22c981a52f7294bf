"""Poisoned bytes around whatever an op allocates: its results, its copies and its scratch.

Only on a GPU: on a CPU, torch's C interface allocates without its dispatcher.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.tensors import poisoned, tensors_in

GUARD_BYTES = 512


class Guards(TorchDispatchMode):
    """The allocations themselves are poisoned too, so an element that a kernel leaves out is wrong."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace.startswith("decodeops"):
            on_gpu = any(tensor.is_cuda for tensor in tensors_in((args, kwargs)))
            with self:  # Stays on inside the op
                return op.redispatch(
                    torch.DispatchKeySet(torch.DispatchKey.CUDA if on_gpu else torch.DispatchKey.CPU),
                    *args,
                    **kwargs,
                )
        if op is torch.ops.aten.empty.memory_format or op is torch.ops.aten.empty_strided.default:
            return self._guarded(op(*args, **kwargs))
        return op(*args, **kwargs)

    def _guarded(self, like):
        size = like.untyped_storage().nbytes()
        buffer = poisoned(GUARD_BYTES + size + GUARD_BYTES, torch.uint8, like.device)
        self.buffers.append(buffer)
        return buffer[GUARD_BYTES:][:size].view(like.dtype).as_strided(like.shape, like.stride())

    def assert_untouched(self):
        for buffer in self.buffers:
            host = buffer.cpu()
            assert host[:GUARD_BYTES].eq(0xFF).all(), "a write before an allocation"
            assert host[-GUARD_BYTES:].eq(0xFF).all(), "a write after an allocation"
