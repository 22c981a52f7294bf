"""Error bounds of latent attention: those of attention with one KV head."""

import torch

from decodeops.reference.mla import listed_keys
from oracles import attention
from oracles.expected import Expected


def mla_paged_decode(q, q_rope, latent_cache, rope_cache, kv_scale=None, **args):
    keys = torch.cat([latent_cache, rope_cache], dim=2).unsqueeze(2)
    args |= {"k_cache": keys, "v_cache": keys, "k_scale": kv_scale, "v_scale": kv_scale}
    out, lse = attention.ORACLES["gqa_paged_decode"](q=torch.cat([q, q_rope], dim=2), **args)
    latent = slice(q.shape[2])
    return Expected("out", out.value[..., latent], out.dtype, out.slack[..., latent]), lse


def sparse_mla_decode(cache, slots, counts=None, **args):
    return mla_paged_decode(**listed_keys(cache, slots, counts), **args)


ORACLES = {"mla_paged_decode": mla_paged_decode, "sparse_mla_decode": sparse_mla_decode}
