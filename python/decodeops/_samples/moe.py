"""Samples for routing tokens to experts, and back."""

import torch

from decodeops import reference
from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    logits, x = (torch.randn(shape, generator=generator).half() for shape in [(5, 128), (5, 512)])
    weights, ids = reference.moe_route(logits, 8, renormalize=True)
    _, pairs, rows, _ = reference.moe_align(ids, 128)
    return {
        "moe_route": {"logits": logits, "top_k": 8, "renormalize": True},
        "moe_align": {
            "expert_ids": ids,
            "num_experts": 64,
            "first_expert": int(ids.median()),
            "block_size": 4,
        },
        "moe_permute": {"x": x, "pairs": pairs, "top_k": 8},
        "moe_combine": {"y": reference.moe_permute(x, pairs, 8), "routing_weights": weights, "rows": rows},
    }
