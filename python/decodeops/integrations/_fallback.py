"""What an engine's own kernel keeps, and the log line that says so."""

import logging
import re
from collections.abc import Mapping
from functools import cache

_logger = logging.getLogger("decodeops")


def first_used(features: Mapping[str, object]) -> str | None:
    return next((name for name, is_used in features.items() if is_used), None)


def first_unsupported(features: Mapping[str, object]) -> str | None:
    """The reason that a report gives for the first of these that is used."""
    feature = first_used(features)
    return feature and f"{feature} is not supported"


def first_set_option(options: dict[str, object], known: tuple[str, ...]) -> str | None:
    """A set option whose name has no known beginning. So those of later releases are never ignored."""
    set_names = (name for name, value in options.items() if value is not None and value is not False)
    return next((name for name in set_names if not name.startswith(known)), None)


def fallback_line(what: str, reason: object) -> str:
    """Layers that differ only in their number share a line."""
    return re.sub(r"\.\d+\.", ".*.", f"decodeops leaves {what} to the engine: {reason}")


def log_fallback(what: str, reason: object) -> None:
    """Warns once in a process."""
    _warn_once(fallback_line(what, reason))


@cache
def _warn_once(message: str) -> None:
    _logger.warning(message)
