"""The indexer's scores have the error of the FP8 tensor cores. Cache rows and chosen keys are exact."""

import torch

from decodeops import reference
from oracles.expected import Expected
from oracles.quantize import exactly
from oracles.scaled import FP8_CORE_ERROR


def append_latent(cache, **args):
    cache = cache.clone()
    reference.append_latent(cache, **args)
    return (Expected("cache", cache, cache.dtype),)


def indexer_logits(logits, q, weights, cache, **table):
    out, terms = logits.double(), torch.zeros_like(logits, dtype=torch.float64)
    reference.indexer_logits(out, q, weights, cache, **table)
    magnitudes = cache.clone()
    magnitudes[:, : cache.shape[1] // 132 * 128] &= 0x7F
    reference.indexer_logits(terms, q.float().abs(), weights.abs(), magnitudes, **table)
    return (Expected("logits", out, logits.dtype, FP8_CORE_ERROR * terms.abs()),)


ORACLES = {
    "append_latent": append_latent,
    "indexer_logits": indexer_logits,
    "topk_indices": exactly(reference.topk_indices, "indices"),
}
