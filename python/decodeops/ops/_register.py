"""Hands the Python parts of an op to the dispatcher."""

from collections.abc import Callable
from functools import wraps

import torch


def register(name: str, fake: Callable[..., object], reference: Callable[..., object] | None = None) -> None:
    """Gives an op its shape inference, and the function that it calls for CPU tensors once they are checked.

    An out form needs no reference: it copies the results of its functional form's.
    """
    torch.library.register_fake(f"decodeops::{name}", _on_one_device(name, fake))
    if reference is not None:
        torch.library.impl(f"decodeops_reference::{name}", "cpu", _like_a_kernel(reference))
        # Or autograd would mark its results, and an out form would copy the mark into its destinations.
        torch.library.impl(f"decodeops_reference::{name}", "AutogradCPU", torch.library.fallthrough_kernel)


def returns_nothing(*args: object, **kwargs: object) -> None:
    """The fake of every op that only writes to its arguments."""


def _on_one_device(name: str, fake: Callable[..., object]) -> Callable[..., object]:
    """One meta tensor sends a call to the fake, past the C++ checks, and its result is uninitialised."""
    parameters = [argument.name for argument in getattr(torch.ops.decodeops, name).default._schema.arguments]
    first_input = parameters[2 if name.endswith("_out") else 0]  # After `out` and `lse`

    @wraps(fake)
    def checked(*args: object, **kwargs: object) -> object:
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        devices = {key: value.device for key, value in arguments.items() if isinstance(value, torch.Tensor)}
        expected = devices[first_input]
        for key, device in devices.items():
            if device != expected:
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
