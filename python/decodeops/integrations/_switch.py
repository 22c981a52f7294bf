"""`DECODEOPS=1`, the one switch of both engines."""

import os

SWITCH = "DECODEOPS"
_VALUES = dict.fromkeys(("1", "true", "on"), True) | dict.fromkeys(("", "0", "false", "off"), False)


def is_switched_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if (is_on := _VALUES.get(value.strip().lower())) is None:
        raise ValueError(f"{SWITCH} must be 1 or 0, got {value!r}")
    return is_on
