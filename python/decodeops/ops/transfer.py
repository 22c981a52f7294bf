"""Moving cache entries between pools."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


def transfer_kv(
    dst: Sequence[Tensor],
    src: Sequence[Tensor],
    dst_slots: Tensor,
    src_slots: Tensor,
    *,
    copy_engine: bool = False,
    max_blocks: int | None = None,
) -> None:
    """Copies slot `src_slots[j]` of each `src[i]` to slot `dst_slots[j]` of `dst[i]`.

    The copy runs in the current stream. As after `copy_(non_blocking=True)`, a host pool may be dropped at
    once, but its values must be left alone until the stream has passed the copy.

    Args:
        dst: Pools [slots, H, D] or [pages, page_size, H, D] with any outer strides, each on the GPU or in
            pinned host memory. For instance the K and V of every layer, or one MLA tensor.
        src: As many pools, each with its partner's dtype, H and D.
        dst_slots: [entries], on the GPU. An entry is skipped if either of its slots is outside its pool.
        src_slots: Likewise.
        copy_engine: Uses no multiprocessors, and suits long runs of neighbouring slots. The slots must then
            be on the CPU, and the call cannot be captured in a CUDA graph.
        max_blocks: The most blocks that the kernel may use. By default 16 if a pool is on the host.
    """
    torch.ops.decodeops.transfer_kv.default(
        list(dst), list(src), dst_slots, src_slots, copy_engine=copy_engine, max_blocks=max_blocks
    )


register("transfer_kv", returns_nothing, reference.transfer_kv, spans_devices=True)
