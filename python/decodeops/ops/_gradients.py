"""No op has a gradient. Left to itself, torch would take it for zero, so a backward pass is made to raise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def call_and_refuse_gradients(
    name: str, written: Sequence[str], run: Callable[[], object], arguments: dict[str, object]
) -> object:
    """Makes a call of which some argument requires a gradient. Only a backward pass through it fails."""
    if not written:
        return _WithoutGradient.apply(name, run, *_needing_gradients(arguments))
    # A written tensor gets no history, or a cache would keep that of every step alive.
    with torch.no_grad():
        run()
    for tensor in _needing_gradients([arguments.get(key) for key in written]):
        owner = tensor if tensor._base is None or tensor._base.is_leaf else tensor._base
        if not owner.is_leaf:
            owner.register_hook(lambda grad: _missing_gradient(name, grad, grad.shape, grad.dtype))
    return None


def _needing_gradients(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.requires_grad]


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], object], *inputs: Tensor) -> object:
        ctx.op, ctx.inputs = name, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = next(grad for grad in grads if grad.is_floating_point())
        return None, None, *(_missing_gradient(ctx.op, grad, shape, dtype) for shape, dtype in ctx.inputs)


def _refuse(name: str, *args: object) -> Tensor:
    raise RuntimeError(f"{name} has no gradient: decodeops is for inference. Detach its inputs or its result")


# An op, because torch.compile traces a backward pass even if nobody runs it.
_MISSING = "decodeops_compile::missing_gradient"
torch.library.define(_MISSING, "(str op, Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor")
torch.library.impl(_MISSING, "default", _refuse)
torch.library.register_fake(_MISSING, lambda op, grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
_missing_gradient = torch.ops.decodeops_compile.missing_gradient.default
