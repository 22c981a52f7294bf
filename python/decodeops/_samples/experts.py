"""A sample for the product with routed experts."""

import torch

from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    return {
        "moe_gemv": {
            "weight": (torch.randn((8, 256, 512), generator=generator) / 16).bfloat16(),
            "x": torch.randn((3, 512), generator=generator).bfloat16(),
            "expert_ids": torch.tensor([[0, 5], [5, 7], [2, -1]]),
            "bias": (torch.randn((8, 256), generator=generator) / 4).bfloat16(),
            "gated": True,
            "activation": "gelu_tanh",
            "out_dtype": torch.float16,
        }
    }
