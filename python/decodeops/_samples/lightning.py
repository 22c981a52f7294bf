"""Samples for linear attention."""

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
    shapes = {
        "out": (2, 4, 64),
        "state": (3, 4, 64, 64),
        "conv_state": (3, 512, 3),
        "qkv": (2, 512),
        "conv_weight": (512, 4),
        "a": (2, 4),
        "b": (2, 4),
        "a_log": (4,),
        "dt_bias": (4,),
        "norm_weight": (64,),
        "z": (2, 4, 64),
    }
    delta = {name: torch.randn(shape, generator=generator).half() for name, shape in shapes.items()}
    return {"lightning_attention_decode": step, "gated_delta_decode": delta | {"slots": step["slots"]}}
