"""The log line that says what an engine's own kernel keeps."""

import logging
import re
from functools import cache

_logger = logging.getLogger("decodeops")


def log_fallback(what: str, reason: object) -> None:
    """Warns once in a process. Layers that differ only in their number share a line."""
    _warn_once(re.sub(r"\.\d+\.", ".*.", f"decodeops leaves {what} to the engine: {reason}"))


@cache
def _warn_once(message: str) -> None:
    _logger.warning(message)
