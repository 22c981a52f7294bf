"""Worst cases multiply from product to product, until they allow anything. So this bound is statistical.

A layer rounds about eight vectors, each of which puts an error of less than one roundoff, as a root mean
square, on every later element. They add up as independent errors do, and the bound is five such deviations.
"""

import math
from unittest import mock

import torch

from decodeops import reference
from decodeops.reference import layers
from oracles.expected import Expected, roundoff

ROUNDINGS, DEVIATIONS = 8, 5


def _root_mean_square(rows):
    return rows.square().nanmean(dim=-1, keepdim=True).sqrt().expand_as(rows)


def decoder_layers(x, k_caches, v_caches, **args):
    stream = x.double()
    caches = [
        [cache.clone() if cache.element_size() == 1 else cache.double() for cache in each]
        for each in (k_caches, v_caches)
    ]
    with mock.patch.object(layers, "moe_route", wraps=layers.moe_route) as route:
        reference.decoder_layers(stream, *caches, **args)

    # An error of u moves a share u / u8 of new FP8 keys to the next code, which is u8 away.
    unit = max([roundoff(x.dtype), *(math.sqrt(roundoff(x.dtype) * roundoff(k.dtype)) for k in k_caches)])
    relative = [DEVIATIONS * unit * math.sqrt(ROUNDINGS * depth) for depth in range(len(k_caches) + 1)]

    # Experts that tie within that error may swap. Then a token is not judged, nor its request's later ones.
    swaps = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    for depth, call in enumerate(route.call_args_list, start=1):
        logits, top_k = call.args
        if top_k < logits.shape[1]:
            last, runner_up = logits.topk(top_k + 1).values[:, -2:].unbind(1)
            swaps |= last - runner_up < relative[depth] / 2 * _root_mean_square(logits)[:, 0]
    if args.get("q_indptr") is not None and len(k_caches) > 1:
        for request in swaps.tensor_split(args["q_indptr"].tolist()):
            request.copy_(request.cumsum(0) > 0)

    def slack(rows, depth, unjudged):
        return (relative[depth] * _root_mean_square(rows)).masked_fill(unjudged, math.inf)

    expected = [Expected("x", stream, x.dtype, slack(stream, len(k_caches), swaps[:, None]))]
    for name, originals, results in zip(("k_caches", "v_caches"), (k_caches, v_caches), caches, strict=True):
        for index, (original, result) in enumerate(zip(originals, results, strict=True)):
            page_count, page_size = result.shape[:2]
            exists = (args["slots"] >= 0) & (args["slots"] < page_count * page_size)
            places = args["slots"][exists] // page_size, args["slots"][exists] % page_size
            value = result.double()
            allowed = torch.full_like(value, -math.inf)  # All else stays exactly as it was
            allowed[places] = slack(value[places], index + 1, swaps[exists, None, None] & (index > 0))
            expected.append(Expected(f"{name}[{index}]", value, original.dtype, allowed))
    return expected


ORACLES = {"decoder_layers": decoder_layers}
