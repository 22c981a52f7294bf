"""Seeded inputs for every op, one module per family."""

from support.families import tables

CASES = [case for family in tables(__name__, "CASES") for case in family]
TYPICAL = [case for case in CASES if case.name in ("typical", "fused-typical", "int8-typical")]
EMPTY = [case for case in CASES if case.name == "empty"]
BY_NAME = {str(case): case for case in CASES}
