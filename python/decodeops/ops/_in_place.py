"""Keeps compiled code from copying a written tensor because it shares a buffer with another.

Two graph inputs that are disjoint parts of one buffer, as after `k, v = torch.empty(2, ...)`, reach Inductor
as two tensors with one storage. It lets an op write only one tensor of a storage in place, and copies the
others. But to Inductor a tensor that an earlier op has written is a new one, with a storage of its own. So an
op that does nothing first claims to write the others, one at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_leaves

_CLAIM = "decodeops_compile::claim"
torch.library.define(_CLAIM, "(Tensor(a!) tensor) -> ()")
torch.library.impl(_CLAIM, "default", lambda tensor: None)
torch.library.register_fake(_CLAIM, lambda tensor: None)


def keep_writes_in_place(op: OpOverload, written: int) -> None:
    """Adds the claims when torch functionalises a call of `op`, which writes its first `written` arguments.

    Eager calls do not come here.
    """

    def rule(
        mode: FunctionalTensorMode, func: OpOverload, types: Any, args: tuple[Any, ...], kwargs: Any
    ) -> object:
        for tensor in _later_of_each_storage(tree_leaves(args[:written])):
            mode.__torch_dispatch__(torch.ops.decodeops_compile.claim.default, types, (tensor,))
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


def _later_of_each_storage(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Views that are taken inside the graph count as their base, which is what an op is said to write."""
    from torch._higher_order_ops.auto_functionalize import get_base  # Here, since it imports the compiler

    by_storage: dict[torch.UntypedStorage, dict[int, Tensor]] = {}
    for tensor in tensors:
        if isinstance(tensor, FunctionalTensor):
            base = tensor if get_base(tensor) is None else get_base(tensor)
            if torch._is_functional_tensor_base(base.elem):  # A view of another dtype has no `_base`
                by_storage.setdefault(base.from_functional().untyped_storage(), {})[id(base)] = base
    return [base for bases in by_storage.values() for base in list(bases.values())[1:]]
