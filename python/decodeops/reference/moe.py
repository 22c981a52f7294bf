"""Routing tokens to experts, and back. A pair is one choice of one token: token * top_k + choice."""

import math

import torch
from torch import Tensor

MAX_EXPERTS, MAX_CHOICES = 1024, 32
DROPPED = -1  # The row of a pair whose expert lives elsewhere


def _best(values: Tensor, count: int) -> Tensor:
    """The indices of each row's largest values. NaN is the largest of all, and the lowest index wins ties."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def moe_route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    sigmoid: bool = False,
    renormalize: bool = False,
    groups: int = 1,
    top_groups: int = 1,
    shared_experts: int = 0,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's best experts in its best groups, then of the shared experts."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    tokens, experts = logits.shape
    scores = logits.sigmoid() if sigmoid else logits.softmax(dim=1)
    merits = logits if bias is None else scores + bias

    by_group = merits.unflatten(1, (groups, experts // groups))
    group_merits = by_group.gather(2, _best(by_group, 1 if bias is None else 2)).sum(dim=2)
    kept_groups = _best(group_merits, top_groups).sort(dim=1).values
    eligible = torch.arange(experts, device=logits.device).view(groups, -1)[kept_groups].flatten(1)
    ids = eligible.gather(1, _best(merits.gather(1, eligible), top_k))

    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    shared = torch.arange(experts, experts + shared_experts, device=logits.device).expand(tokens, -1)
    weights = torch.cat([weights * scale, weights.new_ones(shared.shape)], dim=1)
    return weights, torch.cat([ids, shared], dim=1).int()


def most_blocks(pairs: int, num_experts: int, block_size: int) -> int:
    """What the worst routing needs: a block holds at least one pair, and each expert pads only its last."""
    if block_size == 1:
        return pairs
    return torch.sym_min(pairs, (pairs + num_experts * (block_size - 1)) // block_size)


def moe_align(
    expert_ids: Tensor, num_experts: int, *, first_expert: int = 0, block_size: int = 1
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A stable sort of the local experts' pairs, with each expert's rows padded to whole blocks."""
    experts = expert_ids.flatten().long() - first_expert
    local = ((experts >= 0) & (experts < num_experts)).nonzero().flatten()
    sorted_experts, order = experts[local].sort(stable=True)
    counts = sorted_experts.bincount(minlength=num_experts)
    sizes = (counts + block_size - 1) // block_size * block_size
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    padding_before = offsets[:-1] - (counts.cumsum(0) - counts)
    places = torch.arange(len(local), device=expert_ids.device) + padding_before[sorted_experts]

    blocks = most_blocks(len(experts), num_experts, block_size)
    pairs = experts.new_full((blocks * block_size,), len(experts)).index_put((places,), local[order])
    rows = experts.new_full(experts.shape, DROPPED).index_put((local[order],), places)
    block_experts = experts.new_full((blocks,), -1).index_put((places // block_size,), sorted_experts)
    return offsets.int(), pairs.int(), rows.view(expert_ids.shape).int(), block_experts.int()


def moe_permute(x: Tensor, pairs: Tensor, top_k: int) -> Tensor:
    """Each pair's token. Padding gives zeros, and any other number a row with every bit set."""
    padding = len(x) * top_k
    is_real = (pairs >= 0) & (pairs < padding)
    out = x.new_empty((len(pairs), x.shape[1]))
    out.view(torch.uint8).copy_(torch.where(pairs == padding, 0, 0xFF)[:, None])
    out[is_real] = x[pairs[is_real] // top_k]
    return out


def moe_combine(
    y: Tensor, routing_weights: Tensor, rows: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """residual + the sum over a token's choices of weight * y[row], rounded once."""
    if rows is None:
        rows = torch.arange(routing_weights.numel(), device=y.device).view(routing_weights.shape)
    total = y.new_zeros((len(routing_weights), y.shape[1]), dtype=torch.promote_types(y.dtype, torch.float32))
    if residual is not None:
        total += residual
    for row, weight in zip(rows.T, routing_weights.to(total.dtype).T, strict=True):
        is_real = (row >= 0) & (row < len(y))
        total[is_real] += weight[is_real, None] * y[row[is_real]]
        total[~is_real & (row != DROPPED)] = math.nan
    return total.to(y.dtype)
