"""Hands the Python parts of an op to the dispatcher."""

from collections.abc import Callable

import torch


def register(name: str, fake: Callable[..., object], reference: Callable[..., object] | None = None) -> None:
    """Gives an op its shape inference, and the function that it calls for CPU tensors once they are checked.

    An out form needs no reference: it copies the results of its functional form's.
    """
    torch.library.register_fake(f"decodeops::{name}", fake)
    if reference is not None:
        torch.library.impl(f"decodeops_reference::{name}", "cpu", reference)


def returns_nothing(*args: object, **kwargs: object) -> None:
    """The fake of every op that only writes to its arguments."""
