"""What prepares sparse latent attention: the cache rows, the indexer's scores, and the choice of keys."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


def append_latent(
    cache: Tensor, x: Tensor, rope: Tensor | None, slots: Tensor, *, power_of_two: bool = False
) -> None:
    """Writes new latents, or an indexer's keys, to a cache. FP8 has a scale for each 128 values.

    Args:
        cache: With `rope`, bf16 [pages, page_size, 576] or uint8 [pages, page_size, 656]. Without it, an
            indexer's uint8 [pages, page_size * 132].
        x: Float [T, 512], or [T, 128] without `rope`.
        rope: Float [T, 64], the latents' rotary parts.
        slots: [T], each `page * page_size + offset`. One outside the cache is skipped.
        power_of_two: Round the scales up to powers of two.
    """
    torch.ops.decodeops.append_latent.default(cache, x, rope, slots, power_of_two=power_of_two)


def indexer_logits(
    logits: Tensor, q: Tensor, weights: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor
) -> None:
    """Scores each token's keys as `scale * sum over heads of weight * relu(q . codes)`.

    Args:
        logits: fp32 [T, columns]. Those past a token's length stay as they are. A bad page gives NaN for its
            keys, and a bad length for the whole row.
        q: float8_e4m3fn [T, H, 128], with up to 64 heads.
        weights: fp32 [T, H], which also carry q's scales.
        cache: uint8 [pages, page_size * 132], for a page size that is a multiple of 16. A page holds the 128
            e4m3 codes of each key, and then the fp32 scale of each.
        block_table: [B, max_pages]. Each row serves T / B neighbouring tokens.
        seq_lens: [T], the keys that each token sees.
    """
    torch.ops.decodeops.indexer_logits.default(logits, q, weights, cache, block_table, seq_lens)


def topk_indices(
    logits: Tensor,
    k: int,
    seq_lens: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    page_size: int = 64,
) -> Tensor:
    """Where each row's k largest logits are. The lowest index wins ties, and NaN counts as infinity.

    Args:
        logits: Float [T, columns].
        k: At least 1. It may exceed a row's length.
        seq_lens: [T], the columns that each row has.
        block_table: [B, max_pages], to get cache slots in place of indices. A row serves T / B tokens.
        page_size: The table's, a multiple of 16.

    Returns:
        int32 [T, k], by rising index and followed by -1. A bad length or page gives 2^31 - 1, which is no
        cache's slot.
    """
    return torch.ops.decodeops.topk_indices.default(
        logits, k, seq_lens, block_table=block_table, page_size=page_size
    )


def _fake_topk_indices(logits: Tensor, k: int, *args: object, **options: object) -> Tensor:
    return logits.new_empty((logits.shape[0], k), dtype=torch.int32)


register("append_latent", returns_nothing, reference.append_latent)
register("indexer_logits", returns_nothing, reference.indexer_logits)
register("topk_indices", _fake_topk_indices, reference.topk_indices)
