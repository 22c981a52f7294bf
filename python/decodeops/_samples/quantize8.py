"""Samples for the 8-bit quantisers."""

import torch

from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    x = torch.randn((5, 2048), generator=torch.Generator().manual_seed(0)).half()
    return {"quantize_fp8": {"x": x, "group_size": 128}, "quantize_int8": {"x": x}}
