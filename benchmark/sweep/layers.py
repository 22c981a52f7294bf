"""Sweeps of the norms, the activations and the routing to experts."""

from collections.abc import Callable, Mapping, Sequence

import torch

from benchmark.sweep.inputs import integers, normal, scales, shuffled
from benchmark.sweep.plan import Option, Problem, Sweep, cast, counts, given, near

HIDDEN, EXPERTS, TOP_K = 4096, 128, 8


def _norm(rows: int, hidden: int = HIDDEN) -> Problem:
    return Problem({"x": normal(rows, hidden), "weight": normal(hidden)})


def _add_norm(rows: int, hidden: int = HIDDEN) -> Problem:
    return Problem(_norm(rows, hidden).arguments | {"residual": normal(rows, hidden)})


def _gate(rows: int, hidden: int = HIDDEN) -> Problem:
    return Problem({"x": normal(rows, 2 * hidden)})


def _route(rows: int, experts: int = EXPERTS, top_k: int = TOP_K) -> Problem:
    return Problem({"logits": normal(rows, experts), "top_k": top_k})


def _align(rows: int, experts: int = EXPERTS) -> Problem:
    return Problem({"expert_ids": integers(experts, rows, TOP_K), "num_experts": experts})


def _permute(rows: int, hidden: int = HIDDEN) -> Problem:
    return Problem({"x": normal(rows, hidden), "pairs": shuffled(rows * TOP_K), "top_k": TOP_K})


def _combine(rows: int, hidden: int = HIDDEN, top_k: int = TOP_K) -> Problem:
    return Problem({"y": normal(rows * top_k, hidden), "routing_weights": scales(rows, top_k)})


_NORMS: dict[str, Option] = {"add_one": given(add_one=True), "fp32 weight": cast(torch.float32, "weight")}
_ROUTERS: dict[str, Option] = {
    "sigmoid": given(sigmoid=True),
    "renormalize": given(renormalize=True),
    "bias": lambda _: {"bias": scales(EXPERTS)},
    "groups": given(groups=8, top_groups=4),
}
_SUMS: dict[str, Option] = {
    "rows": lambda plain: {"rows": shuffled(len(plain["y"])).view(-1, TOP_K)},
    "residual": lambda plain: {"residual": normal(len(plain["routing_weights"]), HIDDEN)},
}


def _by_rows(
    op: str,
    make: Callable[..., Problem],
    options: Mapping[str, Option],
    at: Sequence[int] = (64,),
    **axes: Sequence[int],
) -> Sweep:
    return Sweep(op, make, {"rows": counts(272, 16), **axes}, at, options, from_l2=True)


_NORM_WIDTHS = near(1024, 4096, 8192, 16384, 32768)
SWEEPS = [
    _by_rows("rmsnorm", _norm, _NORMS, (1, 64), hidden=_NORM_WIDTHS),
    _by_rows("fused_add_rmsnorm", _add_norm, _NORMS, (1, 64), hidden=_NORM_WIDTHS),
    _by_rows("silu_and_mul", _gate, {}, hidden=near(4096, 14336)),
    _by_rows("gelu_and_mul", _gate, {"tanh": given(tanh=True)}, hidden=near(4096, 14336)),
    _by_rows("moe_route", _route, _ROUTERS, experts=counts(544, 32), top_k=counts(17)),
    _by_rows("moe_align", _align, {"block_size": given(block_size=16)}, experts=counts(544, 32)),
    _by_rows("moe_permute", _permute, {}, hidden=near(HIDDEN)),
    _by_rows("moe_combine", _combine, _SUMS, hidden=near(HIDDEN, step=8), top_k=counts(17)),
]
