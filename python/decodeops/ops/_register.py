"""Hands the Python parts of an op to the dispatcher."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from decodeops import _library


def register(
    name: str,
    fake: Callable[..., object],
    reference: Callable[..., object] | None = None,
    *,
    spans_devices: bool = False,
) -> None:
    """Gives an op its shape inference, and the function that it calls for CPU tensors once they are checked.

    An out form needs no reference: it copies the results of its functional form's. An op that
    `spans_devices` may mix tensors on the host with tensors on a GPU.
    """
    torch.library.register_fake(f"decodeops::{name}", _on_one_device(name, fake, spans_devices))
    if reference is not None:
        torch.library.impl(f"decodeops_reference::{name}", "cpu", _like_a_kernel(reference))
        # Or autograd would mark its results, and an out form would copy the mark into its destinations.
        torch.library.impl(f"decodeops_reference::{name}", "AutogradCPU", torch.library.fallthrough_kernel)


def returns_nothing(*args: object, **kwargs: object) -> None:
    """The fake of every op that only writes to its arguments."""


def returns_out_and_lse(q: Tensor, *args: object, **options: object) -> tuple[Tensor, Tensor]:
    """The fake of every op that attends."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _on_one_device(name: str, fake: Callable[..., object], spans_devices: bool) -> Callable[..., object]:
    """One meta tensor sends a call to the fake, past the C++ checks, and its result is uninitialised."""
    schema = getattr(torch.ops.decodeops, name).default._schema
    parameters = [argument.name for argument in schema.arguments]
    destinations = _library.destinations(name)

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


def _like_a_kernel(reference: Callable[..., object]) -> Callable[..., object]:
    """A kernel knows nothing of the caller's autograd and autocast."""

    @wraps(reference)
    def isolated(*args: object, **kwargs: object) -> object:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return reference(*args, **kwargs)

    return isolated
