"""The ops that the library registers, as the dispatcher knows them."""

import torch

import decodeops  # noqa: F401  Registers the ops
from support.tensors import tensors_in

OPS = sorted(
    name.removeprefix("decodeops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("decodeops::")
)


def overload(op):
    return getattr(torch.ops.decodeops, op).default


def schema(op):
    return overload(op)._schema


def written(op):
    """The names of the arguments that an op writes to."""
    return [argument.name for argument in schema(op).arguments if argument.is_write]


def results_of(op, args, returned):
    """What a call produced, as a tuple: the tensors that it returned, or else those that it wrote to."""
    if returned is None:
        return tuple(tensors_in([args[name] for name in written(op)]))
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def run(backend, op, args):
    return results_of(op, args, getattr(backend, op)(**args))
