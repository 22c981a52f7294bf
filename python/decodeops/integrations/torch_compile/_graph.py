"""Reading and editing a graph of Dynamo's, whose calls are spelled as the user spelled them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols

from decodeops._dtypes import FLOATS

_FAST_DEVICE = "cuda"  # Elsewhere the ops run their references
_TORCH_MODULES = {"torch", "torch.nn.functional", "torch._C._nn", operator.add.__module__}

_VIEWS = {"view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze", "reshape", "getitem"}
# Inductor leaves these to libraries, and so fuses nothing with them.
_LIBRARY_CALLS = {"linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention"}
# Dynamo's record of a tensor shows it as it is after these, even at the nodes before them.
_METADATA_WRITES = {
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "detach_", "requires_grad_"),
}


class KeptError(Exception):
    """Says why a pattern is left as it is."""


class Site:
    """A node at which a rule looks for its pattern.

    A rule returns None if the pattern is not there. Otherwise it checks all its conditions, and only then
    emits new nodes and returns the last.

    Attributes:
        nodes: The pattern's nodes, to which a rule adds any before `root`.
    """

    def __init__(self, root: Node, always: bool) -> None:
        self.root, self.nodes, self._always = root, {root}, always

    def require(self, condition: bool | SymBool, reason: str) -> None:
        """A condition for being right. On dynamic sizes it becomes a guard, so it holds for every call."""
        if not guard_or_false(condition):
            raise KeptError(reason)

    def prefer(self, condition: bool, reason: str) -> None:
        """A condition for being faster."""
        self.require(self._always or condition, reason)

    def operands(self, *arguments: object) -> list[Tensor]:
        """The examples of the pattern's inputs, once they and its result meet what every op asks."""
        tensors = [example(argument) for argument in arguments]
        result = example(self.root)
        # DTensor, nested tensors and the wrappers of vmap and grad are other types.
        self.require(all(type(x) is FakeTensor for x in [*tensors, result]), "not a plain tensor")
        self.require(all(x.layout == torch.strided for x in tensors), "not a plain tensor")
        self.require(all(x.device == result.device for x in tensors), "mixed devices")
        self.require(result.device.type in ("cpu", "cuda"), "not on a CUDA GPU")
        self.prefer(result.device.type == _FAST_DEVICE, "not on a CUDA GPU")
        self.require(all(x.dtype in FLOATS for x in tensors), "not fp16, bf16 or fp32")
        self.require(not has_free_unbacked_symbols(tensors), "a size depends on data")
        self.require(not result.requires_grad, "a gradient is needed")
        self.require(
            not any(callee(node) in _METADATA_WRITES for node in self.root.graph.nodes),
            "the graph reshapes or detaches a tensor in place",
        )
        # Ours is, and later views may rely on the layout that torch would have given.
        self.require(is_contiguous_or_false(result), "the result is not contiguous")
        return tensors

    def number(self, argument: object, name: str) -> float:
        """A scalar's value. One that Dynamo made dynamic is guarded, as torch's own ops would guard it."""
        value = example(argument)
        known = value.node.hint if isinstance(value, SymFloat | SymInt) else value
        self.require(isinstance(known, int | float), f"{name} is not a constant")
        return float(value)

    def emit(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self.root.graph.inserting_before(self.root):
            return self.root.graph.call_function(function, args, kwargs)

    def replace_with(self, result: Node) -> None:
        graph = self.root.graph
        self.root.replace_all_uses_with(result, propagate_meta=True)
        for node in sorted(self.nodes, reverse=True):
            if not node.users:
                graph.erase_node(node)


def example(argument: object) -> Any:
    """The fake tensor or symbolic number that a node stands for. A constant stands for itself."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def typical(size: int | SymInt) -> int:
    """A size in the call that is being compiled, without a guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def callee(node: object) -> str | None:
    """The name of the method, operator or torch function that a node calls."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function" and getattr(node.target, "__module__", None) in _TORCH_MODULES:
        return getattr(node.target, "__name__", None)
    return None


def match(node: object, name: str, *required: str, **optional: object) -> list[Any] | None:
    """A call's arguments in order, if it calls `name` with these parameters and no others."""
    if not isinstance(node, Node) or callee(node) != name:
        return None
    parameters = [*required, *optional]
    given = dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(parameters) or not set(required) <= given.keys() <= set(parameters):
        return None
    return [(optional | given)[parameter] for parameter in parameters]


def is_last_dim(dim: object, tensor: Tensor) -> bool:
    return isinstance(dim, int) and tensor.dim() > 0 and dim in (-1, tensor.dim() - 1)


def is_in_memory(node: Node) -> bool:
    """Whether a tensor is written out in any case, so that Inductor could not fuse away its producer."""
    if callee(node) in _VIEWS and isinstance(base := node.args[0], Node):
        return is_in_memory(base)
    return node.op in ("placeholder", "get_attr") or _is_library_call(node)


def goes_to_memory(node: Node) -> bool:
    """Whether Inductor could fuse a tensor into none of its users."""
    return all(
        goes_to_memory(user) if callee(user) in _VIEWS else user.op == "output" or _is_library_call(user)
        for user in node.users
        if callee(user) != "size"
    )


def _is_library_call(node: Node) -> bool:
    return callee(node) in _LIBRARY_CALLS or getattr(node.target, "namespace", None) == "decodeops"
