"""The base of the modules whose buffers are quantised weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from decodeops.linear._saving import wrap_save_pretrained


class PackedBuffers(nn.Module):
    """No cast of a model changes the buffers, they can be pickled, and `save_pretrained` knows them."""

    def __init__(self) -> None:
        super().__init__()
        wrap_save_pretrained(PackedBuffers)

    def _buffers_in_fp8(self) -> list[str]:
        return []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedBuffers":
        buffers = list(self._buffers.values())

        def keep_dtype(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in buffers):
                target = fn(tensor.new_empty(0))
                if target.dtype != tensor.dtype:
                    return tensor.to(target.device)
            return fn(tensor)

        return super()._apply(keep_dtype, recurse)

    # torch cannot unpickle an FP8 tensor, so it travels as bytes.
    def __getstate__(self) -> dict[str, Any]:
        as_bytes = {name: getattr(self, name).view(torch.uint8) for name in self._buffers_in_fp8()}
        return super().__getstate__() | {"_buffers": self._buffers | as_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        wrap_save_pretrained(PackedBuffers)
        for name in self._buffers_in_fp8():
            setattr(self, name, getattr(self, name).view(torch.float8_e4m3fn))
