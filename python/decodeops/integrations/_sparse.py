"""Which of the engines' sparse latent layers and indexers go to our ops.

The engines still write both caches, and run every prompt.
"""

import torch
from torch import Tensor

import decodeops
from decodeops.integrations._fallback import first_unsupported
from decodeops.reference.codes import SCALE_BLOCK
from decodeops.reference.indexer import INDEXER_KEY_BYTES, LATENT_SIZE
from decodeops.reference.mla import ROPE_SIZE

_MAX_INDEXER_HEADS = 64


def unsupported_attention(
    dtype: torch.dtype, sizes: tuple[int, int], features: dict[str, object]
) -> str | None:
    """Why a layer stays with its engine, if it has one of these features or another that the op lacks."""
    own = {
        f"sparse attention in {dtype}": dtype != torch.bfloat16,
        f"sparse attention over {sizes[0]} + {sizes[1]} values": sizes != (LATENT_SIZE, ROPE_SIZE),
    }
    return first_unsupported(features | own)


def unsupported_indexer(heads: int, head_size: int, features: dict[str, object]) -> str | None:
    is_known = heads <= _MAX_INDEXER_HEADS and head_size == SCALE_BLOCK
    return first_unsupported(features | {f"an indexer of {heads} heads of {head_size}": not is_known})


def best_keys(
    q: Tensor, weights: Tensor, cache: Tensor, table: Tensor, seq_lens: Tensor, k: int, *, as_slots: bool
) -> Tensor:
    """Each token's top k, as slots of the cache or as positions in its request."""
    pages = cache.view(len(cache), -1)
    page_size = pages.shape[1] // INDEXER_KEY_BYTES
    logits = weights.new_empty(len(q), table.shape[1] * page_size)
    decodeops.indexer_logits(logits, q, weights, pages, table, seq_lens)
    return decodeops.topk_indices(
        logits, k, seq_lens, block_table=table if as_slots else None, page_size=page_size
    )
