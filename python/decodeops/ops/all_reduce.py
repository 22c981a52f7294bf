"""The sum of a tensor over the GPUs of one node."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


def all_reduce(
    x: Tensor,
    buffers: Sequence[Tensor],
    faults: Tensor,
    rank: int,
    *,
    two_shot: bool = False,
    timeout: float = 60.0,
) -> None:
    """Replaces `x` with the sum of every rank's, added in fp32 in the order of the ranks and rounded once.

    `decodeops.distributed.Communicator` sets up the arguments, and is the usual way to call this. The ranks
    must make the same calls in the same order, each one call at a time.

    Args:
        x: Float [..., H], of up to 2^27 elements.
        buffers: For each of 2 to 8 ranks, its `decodeops.distributed.new_buffer`, mapped on x's device.
        faults: int32 [ranks, 2] of zeros, on x's device or pinned. `faults[r, 0]` becomes 1 if rank r did not
            come in time, and `faults[r, 1]` if it came with another size, dtype or `two_shot`. What could not
            be summed is then NaN, and so is this rank's every later result on these buffers.
        rank: The caller's.
        two_shot: Each rank sums a share and hands it out: less traffic, one more wait, and the same bits.
        timeout: The longest wait for another rank, in seconds, up to 3600.
    """
    torch.ops.decodeops.all_reduce.default(x, list(buffers), faults, rank, two_shot=two_shot, timeout=timeout)


register("all_reduce", returns_nothing, reference.all_reduce, spans_devices=True)
