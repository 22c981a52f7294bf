"""What surrounds every call from Python, because a library on torch's stable interface cannot do it itself.

That interface has one kind of exception, and no autograd. Kernels written in Python could supply both, but
would add several microseconds to every call.
"""

import re
from collections.abc import Callable
from functools import partial, wraps

import torch
from torch.jit._builtins import _register_builtin

from decodeops import _library
from decodeops.ops._gradients import call_and_refuse_gradients


def intercept(name: str) -> None:
    """Wraps the functions behind `torch.ops.decodeops.<name>` and its overload, for compiled code too.

    An op's hash is its function's, so this must precede any use of the op.
    """
    packet = getattr(torch.ops.decodeops, name)
    packet.default._op = _wrapped(name, packet.default._op)
    packet._op = _wrapped(name, packet._op)
    _register_builtin(packet._op, f"decodeops::{name}")  # TorchScript knows an op by its function


def _wrapped(name: str, function: Callable[..., object]) -> Callable[..., object]:
    parameters, written = _library.parameters(name), _library.written_arguments(name)

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        try:
            needs_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)
            if needs_gradient and not torch.jit.is_tracing():  # A trace can hold the op, but no closure
                arguments = dict(zip(parameters, args, strict=False)) | kwargs
                return call_and_refuse_gradients(name, written, partial(function, *args, **kwargs), arguments)
            return function(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is not RuntimeError or "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(_with_free_memory(str(error))) from None

    return call


def _with_free_memory(message: str) -> str:
    """Asking also raises the true error if the allocation failed because an earlier kernel had crashed."""
    device = re.search(r"cuda:\d+", message)
    if device is None:
        return message
    free, total = torch.cuda.mem_get_info(device[0])
    return f"{message}, where {free / 2**20:.0f} MiB of {total / 2**20:.0f} MiB are free"
