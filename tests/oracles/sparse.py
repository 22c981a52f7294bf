"""Lists are exact, and made here from sets of keys, with no code of the reference's."""

import math
from itertools import product

import torch

from decodeops import reference
from oracles.attention import FP16_UNDERFLOW, FP32_ERROR, finite
from oracles.expected import Expected, roundoff
from support.tensors import F16, F32


def _group_lists(verticals, slashes, slash_0, kv_len):
    """`slash_0` is the key that the main diagonal gives the group's first query."""
    blocks, covered = [], set()
    for slash in slashes:
        missing = set(range(max(slash_0 - slash, 0), slash_0 - slash + 64)) - covered
        if slash >= 0 and missing and min(missing) < kv_len:
            blocks.append(min(missing))
            covered |= set(range(blocks[-1], blocks[-1] + 64))
    return blocks, sorted(key for key in set(verticals) - covered if 0 <= key < min(slash_0 + 64, kv_len))


def vertical_slash_indices(
    verticals, slashes, q_lens, kv_lens, max_q_len, causal=True, vertical_counts=None, slash_counts=None
):
    shape = (*verticals.shape[:2], math.ceil(max_q_len / 64))
    block_count, column_count = torch.zeros(2, *shape, dtype=torch.int32)
    block_offset, column_index = (block_count.new_zeros(*shape, x.shape[2]) for x in (slashes, verticals))
    for request, head in product(*map(range, shape[:2])):
        q_len, kv_len = int(q_lens[request]), int(kv_lens[request])
        chosen = [
            choices[request, head, : None if counts is None else counts[head]].tolist()
            for choices, counts in ((verticals, vertical_counts), (slashes, slash_counts))
        ]
        for group in range(math.ceil(q_len / 64)):
            at = request, head, group
            blocks, columns = _group_lists(*chosen, 64 * group + kv_len - q_len * causal, kv_len)
            block_count[at], block_offset[at][: len(blocks)] = len(blocks), torch.tensor(blocks)
            column_count[at], column_index[at][: len(columns)] = len(columns), torch.tensor(columns)
    return (
        Expected("block_count", block_count, torch.int32),
        Expected("block_offset", block_offset, torch.int32),
        Expected("column_count", column_count, torch.int32),
        Expected("column_index", column_index, torch.int32),
    )


def sparse_attention(q, k, v, lse_base2=False, **args):
    """The bound of decode attention: each weight is rounded for the MMA, and inherits its logit's error."""
    dtype, q = q.dtype, q.double()
    out, lse = reference.sparse_attention(q, k, v, **args)
    terms, _ = reference.sparse_attention(q, k, v.abs(), **args)

    # The largest sum of a logit's terms is at most the LSE with all their signs made positive.
    soft_cap, sm_scale = args.pop("soft_cap", None) or 0, args.get("sm_scale")
    args |= {"alibi_slopes": None, "sm_scale": sm_scale and abs(sm_scale)}
    _, products = reference.sparse_attention(q.abs(), k.abs(), v, **args)
    logit_error = FP32_ERROR * (1 + finite(products) + finite(lse).abs() + soft_cap)

    slack = 2 * (roundoff(dtype) + logit_error[..., None]) * terms
    if dtype == F16:
        mean_v, log_keys = reference.sparse_attention(torch.zeros_like(q), k, v.abs(), **args)
        slack += FP16_UNDERFLOW * (log_keys / 2).exp()[..., None] * mean_v
    log_of_base = math.log(2) if lse_base2 else 1
    return Expected("out", out, dtype, slack), Expected(
        "lse", lse / log_of_base, F32, logit_error / log_of_base
    )


ORACLES = {"vertical_slash_indices": vertical_slash_indices, "sparse_attention": sparse_attention}
