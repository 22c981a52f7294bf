"""A sample for linear attention."""

import torch

from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn((3, 2, 4, 96), generator=generator) / 3).half()
    step = {
        "out": torch.zeros_like(v),
        "state": torch.randn((3, 4, 96, 96), generator=generator) / 3,
        "q": q,
        "k": k,
        "v": v,
        "slopes": torch.tensor([0.5, 0.25, 0.01, 0.0]),
        "slots": torch.tensor([2, 0]),
    }
    return {"lightning_attention_decode": step}
