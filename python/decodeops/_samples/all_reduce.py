"""A sample for `all_reduce`, which one thread can run because the other ranks have already arrived."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from decodeops._samples import Arguments
from decodeops.reference.all_reduce import HEADER_BYTES, Participant


def last_to_arrive(
    inputs: Sequence[Tensor], buffers: Sequence[Tensor], rank: int, two_shot: bool
) -> Arguments:
    """A call by `rank` that finds all that the others will send it. No channel may take over two steps."""
    faults = torch.zeros((len(inputs), 2), dtype=torch.int32)
    rehearsal = [buffer.clone() for buffer in buffers]
    runs = [Participant(x.clone(), rehearsal, faults, i, two_shot, 60).run() for i, x in enumerate(inputs)]
    for _ in zip_longest(*runs):
        pass
    others = [sender for sender in range(len(inputs)) if sender != rank]
    buffers[rank][:, :, others] = rehearsal[rank][:, :, others]
    options = {"rank": rank, "two_shot": two_shot, "timeout": 0.1}
    return {"x": inputs[rank], "buffers": list(buffers), "faults": faults, **options}


def samples() -> dict[str, Arguments]:
    inputs = torch.randn((3, 2, 896), generator=torch.Generator().manual_seed(0)).half()
    buffers = [torch.zeros((2, 2, 3, HEADER_BYTES + 1024), dtype=torch.uint8) for _ in inputs]
    return {"all_reduce": last_to_arrive(inputs.unbind(), buffers, rank=1, two_shot=True)}
