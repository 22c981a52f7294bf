"""Samples for latent attention."""

import torch

from decodeops import reference
from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    """The first request is long enough to be split among blocks."""
    generator = torch.Generator().manual_seed(0)
    q, q_rope = torch.randn(3, 16, 576, generator=generator).half().split([512, 64], dim=2)
    latents, ropes = torch.randn(48, 16, 576, generator=generator).half().split([512, 64], dim=2)
    args = {
        "q": q,
        "q_rope": q_rope,
        "latent_cache": latents,
        "rope_cache": ropes,
        "kv_indptr": None,
        "kv_indices": torch.randperm(48, generator=generator).view(3, 16),
        "sm_scale": 192**-0.5,
        "seq_lens": torch.tensor([250, 17, 0]),
    }
    destinations = {"out": q.new_zeros(q.shape), "lse": torch.zeros(q.shape[:2])}
    packed = torch.zeros(48, 16, 656, dtype=torch.uint8)
    reference.append_latent(packed, latents.flatten(0, 1) / 4, ropes.flatten(0, 1), torch.arange(768))
    slots = torch.randint(-99, 768, (3, 300), generator=generator)
    sparse = {
        "q": q.bfloat16(),
        "q_rope": q_rope.bfloat16(),
        "cache": packed,
        "slots": slots,
        "sm_scale": 0.05,
    }
    return {
        "mla_paged_decode": args,
        "mla_paged_decode_out": destinations | args,
        "sparse_mla_decode": sparse,
    }
