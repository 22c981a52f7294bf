"""`rms_norm`, and RMSNorm written out in tensor operations, become `decodeops.rmsnorm`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from decodeops.integrations.torch_compile._graph import (
    Site,
    callee,
    example,
    goes_to_memory,
    is_in_memory,
    is_last_dim,
    match,
    typical,
)

# Inductor keeps shorter rows in registers too, several to a block. Other widths miss our fast kernel.
_FAST_COLUMNS = range(1024 + 8, 16384 + 1, 8)
_MAX_COLUMNS = 2**24
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}


class _Norm(NamedTuple):
    x: Node
    weight: Any
    eps: Any
    add_one: bool = False


def replace(site: Site) -> Node | None:
    if not (norm := _builtin(site) or _written_out(site)):
        return None
    site.require(norm.weight is not None, "there is no weight")
    x, weight = site.operands(norm.x, norm.weight)
    site.require(x.dim() > 0 and weight.dim() == 1, "the weight is not a vector over the last dimension")
    site.require(weight.shape[0] == x.shape[-1], "the weight is not a vector over the last dimension")
    site.require(example(site.root).dtype == x.dtype, "the result has another dtype than x")
    for condition in (x.shape[-1] > 0, x.shape[-1] <= _MAX_COLUMNS, x.numel() < 2**31):
        site.require(condition, "the size is not supported")
    eps = site.number(norm.eps, "eps")
    site.require(0 <= eps <= torch.finfo(torch.float32).max, "eps is negative or not finite")

    site.prefer(typical(x.shape[-1]) in _FAST_COLUMNS, "Inductor's kernel suits this width")
    site.prefer(typical(x.stride(-1)) == 1, "the rows would be copied")
    # Fused with a residual add, say, a norm costs no launch at all, and no kernel of ours can beat that.
    site.prefer(is_in_memory(norm.x) and goes_to_memory(site.root), "Inductor can fuse it")
    return site.emit(torch.ops.decodeops.rmsnorm.default, norm.x, norm.weight, eps, add_one=norm.add_one)


def _builtin(site: Site) -> _Norm | None:
    if not (call := match(site.root, "rms_norm", "input", "normalized_shape", weight=None, eps=None)):
        return None
    x, _, weight, eps = call  # The weight has the normalised shape
    return _Norm(x, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def _written_out(site: Site) -> _Norm | None:
    """`x * rsqrt(mean(x ** 2) + eps) * weight`, or `* (1 + weight)`, with casts between the steps."""
    for scaled, factor, outer in _factors(site.root):
        for wide, inverse, inner in _factors(scaled):
            if not (statistic := _inverse_rms(inverse)):
                continue
            squared, eps, steps = statistic
            x, x_casts = _before_casts(wide, torch.float32)
            also_x, more_casts = _before_casts(squared, torch.float32)
            if x is not also_x:
                continue
            weight, add_one, weight_steps = _weight(factor)
            site.nodes.update(outer, inner, steps, x_casts, more_casts, weight_steps)
            _require_precision(site, x, squared, [*outer, *inner])
            _require_no_interruption(site)
            shared = any(not site.nodes.issuperset(node.users) for node in site.nodes - {site.root})
            site.require(not shared, "a step of it is used elsewhere")
            return _Norm(x, weight, eps, add_one)
    return None


def _inverse_rms(node: Any) -> tuple[Node, Any, list[Node]] | None:
    """x, eps and the nodes of `rsqrt(mean(x ** 2, -1, keepdim=True) + eps)`."""
    if not (root := match(node, "rsqrt", "input")) or not (terms := match(root[0], "add", "input", "other")):
        return None
    for mean, eps in (terms, terms[::-1]):
        if call := match(mean, "mean", "input", "dim", "keepdim"):
            squares, dim, keepdim = call
            x = _squared(squares)
            if x is not None and keepdim is True and is_last_dim(_only(dim), example(x)):
                return x, eps, [node, root[0], mean, squares]
    return None


def _squared(node: Any) -> Node | None:
    if call := match(node, "square", "input"):
        return call[0]
    if (call := match(node, "pow", "input", "exponent")) and call[1] == 2:
        return call[0]
    if (call := match(node, "mul", "input", "other")) and call[0] is call[1]:
        return call[0]
    return None


def _weight(factor: Any) -> tuple[Any, bool, list[Node]]:
    """The weight in a factor of `weight` or `1 + weight`, whether it is the latter, and the nodes passed."""
    terms = match(factor, "add", "input", "other") or []
    # In 16 bits, the sum would round away most of a small weight.
    if 1 in terms and getattr(example(factor), "dtype", None) == torch.float32:
        weight, casts = _before_casts(terms[1 - terms.index(1)], torch.float32)
        return weight, True, [factor, *casts]
    weight, casts = _before_casts(factor, torch.float32)
    return weight, False, casts


def _factors(node: Any) -> Iterator[tuple[Any, Any, list[Node]]]:
    """Both orders of the factors of a product under any casts, each with the nodes passed."""
    node, casts = _before_casts(node)
    if call := match(node, "mul", "input", "other"):
        yield call[0], call[1], [*casts, node]
        yield call[1], call[0], [*casts, node]


def _before_casts(node: Any, dtype: torch.dtype | None = None) -> tuple[Any, list[Node]]:
    """What a chain of casts (to `dtype`, if given) starts from, and the casts."""
    casts = []
    while callee(node) in _CASTS and isinstance(after := example(node), Tensor):
        if dtype not in (None, after.dtype) or after.device != example(node.args[0]).device:
            break
        casts.append(node)
        node = node.args[0]
    return node, casts


def _only(dim: object) -> object:
    return dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim


def _require_precision(site: Site, x: Node, squared: Node, products: list[Node]) -> None:
    """We round once. The pattern may round to x's dtype on the way too, which Inductor also skips."""
    site.require(example(squared).dtype == torch.float32, "the squares are not summed in fp32")
    dtypes = {example(node).dtype for node in products}
    site.require(dtypes <= {torch.float32, example(x).dtype}, "it passes through another dtype")


def _require_no_interruption(site: Site) -> None:
    """The graph is not functional: a node between the steps could write to x, or switch gradients off."""
    node = min(site.nodes)
    while node is not site.root:
        harmless = node in site.nodes or node.op == "get_attr" or callee(node) in ("item", "size")
        site.require(harmless, "other work comes between its steps")
        node = node.next
