"""Samples for sparse attention."""

import torch

from decodeops import reference
from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([200, 200])
    pattern: Arguments = {
        "verticals": torch.tensor([0, 1, 90, 150]).repeat(2, 4, 1),
        "slashes": torch.tensor([[[170, 2, 1, 0]], [[40, 39, 20, 0]]]).repeat(1, 4, 1),
        "q_lens": lengths,
        "kv_lens": lengths,
        "max_q_len": 200,
    }
    q, k, v = torch.randn((2, 200, 8, 128), generator=generator).half().split([4, 2, 2], dim=2)
    names = "block_count", "block_offset", "column_count", "column_index"
    lists = dict(zip(names, reference.vertical_slash_indices(**pattern), strict=True))
    attention = {"q": q, "k": k, "v": v} | lists
    return {
        "vertical_slash_indices": pattern,
        "sparse_attention": attention,
        "sparse_attention_out": {"out": torch.zeros_like(q), "lse": torch.zeros(q.shape[:3])} | attention,
    }
