"""The cases of each family of ops."""

from benchmark.cases import attention, conversion, gemv, sampling

SUITES = [*attention.SUITES, *gemv.SUITES, *conversion.SUITES, *sampling.SUITES]
