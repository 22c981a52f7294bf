"""Random calls of the routing ops."""

import torch

from cases import moe
from support.tensors import E4M3, E5M2, FLOATS


def route(draw):
    groups = draw.choice((1, 1, 1, 2, 4, 8, 16, 32))
    experts, top_groups = draw.size(1024, groups), draw.size(groups)
    top_k = draw.size(min(32, experts // groups * top_groups))
    sizes = {"experts": experts, "top_k": top_k, "groups": groups, "top_groups": top_groups}
    options = draw.flags("sigmoid", "renormalize") | draw.some(
        bias=draw.float_dtype(),
        levels=draw.size(50, least=2),
        shared_experts=draw.randint(0, 32 - top_k),
        scale=draw.uniform(0, 16),
    )
    args = moe.logits(draw.tensors, draw.rows(10 * draw.wide), dtype=draw.float_dtype(), **sizes, **options)
    return moe.without_near_ties(draw.tensors, args) if "bias" in args else args


def align(draw):
    experts = draw.size(1024)
    options = draw.some(
        first_expert=draw.size(100), block_size=draw.size(130), spread=(-1, draw.size(2 * experts))
    )
    sizes = draw.rows(100 * draw.wide), draw.size(32), experts
    return moe.choices(draw.tensors, *sizes, index=draw.index_dtype(), **options)


def permute(draw):
    sizes = draw.rows(), draw.size(1200 * draw.wide, draw.choice((1, 4, 16))), draw.size(9)
    dtype = draw.choice((*FLOATS, E4M3, E5M2, torch.int8))
    return moe.tokens(draw.tensors, *sizes, dtype, draw.size(8), draw.index_dtype())


def combine(draw):
    sizes = draw.rows(), draw.size(1200 * draw.wide, 8), draw.size(32)
    dtypes = draw.float_dtype(), draw.float_dtype(), draw.choice((None, torch.int32, torch.int64))
    return moe.results(draw.tensors, *sizes, *dtypes, residual=draw.flag())


DRAWS = {"moe_route": route, "moe_align": align, "moe_permute": permute, "moe_combine": combine}
