"""What prepares sparse latent attention: the cache rows, the indexer's scores, and the choice of keys."""

import math

import torch
from torch import Tensor

from decodeops.reference.codes import SCALE_BLOCK
from decodeops.reference.quantize8 import quantize_fp8

LATENT_SIZE = 512
PACKED_ROPE_START = LATENT_SIZE + LATENT_SIZE // SCALE_BLOCK * 4
INDEXER_KEY_BYTES = SCALE_BLOCK + 4
BAD_SLOT = 2**31 - 1


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy with the same bytes, whatever the alignment."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _split_pages(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of an indexer's codes and scales as bytes, [pages, page_size, 128] and [pages, page_size, 4]."""
    page_size = cache.shape[1] // INDEXER_KEY_BYTES
    codes, scales = cache.split([page_size * SCALE_BLOCK, page_size * 4], dim=1)
    return codes.unflatten(1, (page_size, SCALE_BLOCK)), scales.unflatten(1, (page_size, 4))


def unpack_latents(rows: Tensor) -> Tensor:
    """bf16 [..., 576] from cache rows. A code times its scale is rounded to fp32, and then to bf16."""
    if rows.dtype != torch.uint8:
        return rows
    codes, scales, rope = rows.tensor_split([LATENT_SIZE, PACKED_ROPE_START], dim=-1)
    factors = _as(scales, torch.float32).repeat_interleave(SCALE_BLOCK, dim=-1)
    latents = codes.view(torch.float8_e4m3fn).float() * factors
    return torch.cat([latents.bfloat16(), _as(rope, torch.bfloat16)], dim=-1)


def append_latent(
    cache: Tensor, x: Tensor, rope: Tensor | None, slots: Tensor, *, power_of_two: bool = False
) -> None:
    """Stores x, as `quantize_fp8` codes it unless the cache is bf16, in the slots that exist."""
    codes, scales = quantize_fp8(x, group_size=SCALE_BLOCK, power_of_two=power_of_two)
    parts = [_as(codes, torch.uint8), _as(scales, torch.uint8)]
    if rope is None:
        writes = list(zip(_split_pages(cache), parts, strict=True))
    elif cache.dtype == torch.uint8:
        writes = [(cache, torch.cat([*parts, _as(rope.bfloat16(), torch.uint8)], dim=1))]
    else:
        writes = [(cache, torch.cat([x.bfloat16(), rope.bfloat16()], dim=1))]
    slots = slots.long()
    for target, rows in writes:
        page_count, page_size = target.shape[:2]
        exists = (slots >= 0) & (slots < page_count * page_size)
        target[slots[exists] // page_size, slots[exists] % page_size] = rows[exists]


def _lengths(logits: Tensor, seq_lens: Tensor | None, table: Tensor | None, page_size: int) -> list[int]:
    """Of each token, or -1 where it is impossible."""
    tokens, most = logits.shape
    if table is not None:
        most = min(most, table.shape[1] * page_size)
    return [
        each if 0 <= each <= most else -1
        for each in ([most] * tokens if seq_lens is None else seq_lens.tolist())
    ]


def indexer_logits(
    logits: Tensor, q: Tensor, weights: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor
) -> None:
    """Writes `scale * sum over heads of weight * relu(q . codes)` for each of a token's keys."""
    codes, scales = _split_pages(cache)
    page_size = codes.shape[1]
    for token, length in enumerate(_lengths(logits, seq_lens, block_table, page_size)):
        if length < 0:
            logits[token] = math.nan
            continue
        pages = block_table[token * len(block_table) // len(logits), : -(-length // page_size)].long()
        exists = (pages >= 0) & (pages < len(cache))
        keys = codes[pages[exists]].view(torch.float8_e4m3fn).to(logits.dtype)
        terms = (keys @ q[token].to(logits.dtype).T).relu() * weights[token]
        row = logits.new_full((len(pages), page_size), math.nan)
        row[exists] = terms.sum(dim=-1) * _as(scales[pages[exists]], torch.float32)[..., 0]
        logits[token, :length] = row.flatten()[:length]


def topk_indices(
    logits: Tensor,
    k: int,
    seq_lens: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    page_size: int = 64,
) -> Tensor:
    """The first k of a stable sort, in rising order and followed by -1. NaN counts as infinity."""
    out = logits.new_full((len(logits), k), -1, dtype=torch.int32)
    for token, length in enumerate(_lengths(logits, seq_lens, block_table, page_size)):
        if length < 0:
            out[token] = BAD_SLOT
            continue
        values = logits[token, :length].float().nan_to_num(math.inf, math.inf, -math.inf)
        chosen = values.argsort(descending=True, stable=True)[:k].sort().values
        if block_table is not None:
            pages = block_table[token * len(block_table) // len(logits), chosen // page_size].long()
            exists = (pages >= 0) & (pages <= BAD_SLOT)
            chosen = (pages * page_size + chosen % page_size).where(exists, BAD_SLOT).clamp(max=BAD_SLOT)
        out[token, : len(chosen)] = chosen
    return out
