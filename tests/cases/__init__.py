"""Seeded inputs for every op, one module per family."""

from cases import activation, attention, gemv, norm, quantize, rope, sampling, speculative, transfer, trees

FAMILIES = (attention, gemv, quantize, norm, activation, rope, sampling, speculative, transfer, trees)
CASES = [case for family in FAMILIES for case in family.CASES]
TYPICAL = [case for case in CASES if case.name in ("typical", "fused-typical")]
EMPTY = [case for case in CASES if case.name == "empty"]
BY_NAME = {str(case): case for case in CASES}
