"""Seeded inputs for every op, one module per family."""

from cases import attention, gemv, quantize, sampling

CASES = [*attention.CASES, *gemv.CASES, *quantize.CASES, *sampling.CASES]
TYPICAL = [case for case in CASES if case.name == "typical"]
EMPTY = [case for case in CASES if case.name == "empty"]
BY_NAME = {str(case): case for case in CASES}
