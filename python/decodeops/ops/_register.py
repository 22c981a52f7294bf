"""Hands the Python parts of an op to the dispatcher."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from decodeops import _library
from decodeops.ops._in_place import keep_writes_in_place
from decodeops.ops._intercept import intercept
from decodeops.ops._offsets import specialise_on_offsets
from decodeops.ops._pinned import record_host_tensors
from decodeops.reference.attention import result_dtype


def register(
    name: str,
    fake: Callable[..., object],
    reference: Callable[..., Any],
    *,
    spans_devices: bool = False,
) -> None:
    """Gives an op its shape inference, and the function that it calls for CPU tensors once they are checked.

    An out form takes its functional form's reference. An op that `spans_devices` may mix tensors on the host
    with tensors on a GPU.
    """
    qualified = f"decodeops::{name}"
    intercept(name)
    if written := len(_library.written_arguments(name)):  # They lead the schema
        fake = _with_offsets(fake, written)
        keep_writes_in_place(getattr(torch.ops.decodeops, name).default, written)
    torch.library.register_fake(qualified, _on_one_device(name, fake, spans_devices))
    torch.library.impl(qualified, "cpu", _cpu_kernel(name, reference))
    if spans_devices:
        torch.library.impl(qualified, "cuda", _kernel_with_host_tensors(name))


def returns_nothing(*args: object, **kwargs: object) -> None:
    """The fake of every op that only writes to its arguments."""


def returns_out_and_lse(q: Tensor, *args: object, **options: object) -> tuple[Tensor, Tensor]:
    """The fake of every op that attends."""
    return q.new_empty(q.shape, dtype=result_dtype(q)), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _with_offsets(fake: Callable[..., object], written: int) -> Callable[..., object]:
    @wraps(fake)
    def specialised(*args: object, **kwargs: object) -> object:
        specialise_on_offsets([leaf for leaf in tree_leaves(args[:written]) if isinstance(leaf, Tensor)])
        return fake(*args, **kwargs)

    return specialised


def _on_one_device(name: str, fake: Callable[..., object], spans_devices: bool) -> Callable[..., object]:
    """One meta tensor sends a call to the fake, past the C++ checks, and its result is uninitialised."""
    parameters, destinations = _library.parameters(name), _library.destinations(name)

    @wraps(fake)
    def checked(*args: object, **kwargs: object) -> object:
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        devices = [
            (key, leaf.device)
            for key, value in arguments.items()
            for leaf in tree_leaves(value)
            if isinstance(leaf, Tensor)
        ]
        first_input, expected = next(pair for pair in devices if pair[0] not in destinations)
        for key, device in devices:
            if device != expected and (not spans_devices or "meta" in (device.type, expected.type)):
                raise RuntimeError(f"{name}: {key} must be on {expected} as {first_input} is, got {device}")
        return fake(*args, **kwargs)

    return checked


def _cpu_kernel(name: str, reference: Callable[..., Any]) -> Callable[..., object]:
    """Checks the arguments as for a GPU. Like a kernel there, it ignores autograd and autocast."""
    check = getattr(torch.ops.decodeops_native, name).default
    count = len(_library.destinations(name))

    def kernel(*args: Any, **kwargs: object) -> object:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            check(*args, **kwargs)
            results = reference(*args[count:], **kwargs)
            if count == 0:
                return results
            for destination, result in zip(args[:count], results, strict=True):
                if destination is not None:
                    destination.copy_(result)
            return None

    return kernel


def _kernel_with_host_tensors(name: str) -> Callable[..., None]:
    launch = getattr(torch.ops.decodeops_native, name).default

    def kernel(*args: object, **kwargs: object) -> None:
        values = [value for arg in args for value in (arg if isinstance(arg, list) else (arg,))]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if on_host := [tensor for tensor in tensors if tensor.is_cpu]:
            record_host_tensors(on_host, next(tensor.device for tensor in tensors if tensor.is_cuda))
        launch(*args, **kwargs)

    return kernel
