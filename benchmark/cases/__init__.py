"""The cases of each family of ops."""

from benchmark.cases import attention, gemv, sampling

SUITES = [*attention.SUITES, *gemv.SUITES, *sampling.SUITES]
