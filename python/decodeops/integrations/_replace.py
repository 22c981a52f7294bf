"""Changes an engine's object for a moment."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """For one call, so that prefills and draft models, which share the owner, keep what they had."""
    own = vars(owner)
    was_own, stock = name in own, own.get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock) if was_own else delattr(owner, name)
