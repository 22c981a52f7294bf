"""Samples for the ops that prepare sparse latent attention."""

import torch

from decodeops import reference
from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    """Keys and queries are small whole numbers, which the FP8 tensor cores add up exactly."""
    generator = torch.Generator().manual_seed(0)
    keys, q = (torch.randint(-2, 3, (*rows, 128), generator=generator).float() for rows in [(768,), (2, 64)])
    cache, slots = torch.zeros(12, 64 * 132, dtype=torch.uint8), torch.arange(768)
    reference.append_latent(cache, keys, None, slots, power_of_two=True)
    pages = torch.randperm(12, generator=generator).view(2, 6)
    table = {"block_table": pages, "seq_lens": torch.tensor([380, 17])}
    queries = {"q": q.to(torch.float8_e4m3fn), "weights": torch.rand(2, 64, generator=generator)}
    return {
        "append_latent": {"cache": torch.zeros_like(cache), "x": keys, "rope": None, "slots": slots},
        "indexer_logits": {"logits": torch.zeros(2, 384), "cache": cache} | queries | table,
        "topk_indices": {"logits": torch.randn(2, 384, generator=generator), "k": 100} | table,
    }
