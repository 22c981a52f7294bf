"""Choosing a token from logits. The filters and the draw work in float64."""

import math

import torch
from torch import Tensor

from decodeops.reference.philox import philox, split_words


def argmax(logits: Tensor) -> Tensor:
    """The index of each row's first NaN, or else of the first of its largest values."""
    return logits.argmax(dim=-1).to(torch.int32).contiguous()


def sample(
    logits: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    *,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    from_probs: bool = False,
) -> Tensor:
    """Each kept token draws an exponential time and divides it by its weight. The least wins."""
    values, heat = logits.double(), _column(temperature, 1, logits)
    levels = values.clamp(min=0).log() if from_probs else values
    best = levels.amax(dim=1, keepdim=True)
    log_weights = (levels - best) / heat.clamp(1e-30, 1e30)

    kept = _top_k_then_top_p(values, log_weights.exp(), top_k, top_p) & (log_weights > -math.inf)
    kept &= _min_p(values, min_p, heat.clamp(1e-30, 1e30), from_probs)
    speeds = log_weights - _exponential_times(seeds, offsets, logits.shape[1]).log()
    winners = argmax(speeds.where(kept, -math.inf))
    return winners.where((best.isfinite() & (heat > 0))[:, 0], argmax(logits))


def renorm_probs(
    probs: Tensor, *, top_k: Tensor | None = None, top_p: Tensor | None = None, min_p: Tensor | None = None
) -> Tensor:
    """The kept probabilities over their sum. A row with a NaN, a +inf or nothing positive is all NaN."""
    weights = probs.double().clamp(min=0)
    kept = _top_k_then_top_p(weights, weights, top_k, top_p) & _min_p(weights, min_p, 1, from_probs=True)
    out = weights.where(kept, 0)
    out = (out / out.sum(dim=1, keepdim=True)).where(weights.isfinite().all(dim=1, keepdim=True), math.nan)
    return out.to(probs.dtype).contiguous()


def apply_token_bitmask(logits: Tensor, bitmask: Tensor, indices: Tensor | None = None) -> None:
    """Token t is allowed if bit t % 32 of word t // 32 is set. Tokens past the mask stay as they are."""
    rows, columns = min(len(logits), len(bitmask)), min(logits.shape[1], 32 * bitmask.shape[1])
    tokens = torch.arange(columns, device=logits.device)
    forbidden = bitmask[:rows, tokens // 32] >> tokens % 32 & 1 == 0
    if indices is not None:
        forbidden &= torch.isin(torch.arange(rows, device=logits.device), indices)[:, None]
    logits[:rows, :columns].masked_fill_(forbidden, -math.inf)


def _column(setting: Tensor | None, default: float, like: Tensor) -> Tensor:
    return (like.new_full((1,), default) if setting is None else setting).double().reshape(-1, 1)


def _top_k_then_top_p(values: Tensor, weights: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Which tokens are kept. Among equal values, the lowest index comes first."""
    kept = torch.ones_like(values, dtype=torch.bool)
    if top_k is None and top_p is None:
        return kept
    k, p = _column(top_k, 0, values), _column(top_p, 1, values)
    order = (values + 0.0).argsort(dim=1, descending=True, stable=True)  # The sum turns -0 into 0
    places = torch.arange(values.shape[1], device=values.device)
    in_top_k = (places < k) | (k <= 0)
    through = weights.gather(1, order).where(in_top_k, 0).cumsum(dim=1)
    in_top_p = (through.roll(1, dims=1) < p * through[:, -1:]) | (places == 0) | ~(p < 1)
    return kept.scatter(1, order, in_top_k & in_top_p)


def _min_p(values: Tensor, min_p: Tensor | None, temperature: Tensor | float, from_probs: bool) -> Tensor:
    """The least probability is rounded to fp32, as a product of fp32 tensors would be."""
    ratio, best = _column(min_p, 0, values).clamp(max=1), values.amax(dim=1, keepdim=True)
    least = (best * ratio**temperature).float() if from_probs else best + temperature * ratio.log()
    return (values >= least) | ~(ratio > 0)


def _exponential_times(seeds: Tensor, offsets: Tensor, columns: int) -> Tensor:
    """Token t takes word t % 4 of the counter (t // 4, 0, offset), under the seed as key."""
    quads = torch.arange(math.ceil(columns / 4), device=seeds.device)
    counter = (*split_words(quads), *split_words(offsets.reshape(-1, 1)))
    bits = torch.stack(philox(split_words(seeds.reshape(-1, 1)), counter), dim=2).flatten(1)[:, :columns]
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log1p(-uniform.double())
