"""The cases of each family of ops."""

from benchmark.cases import attention, conversion, gemv, sampling, small_ops

SUITES = [*attention.SUITES, *gemv.SUITES, *conversion.SUITES, *small_ops.SUITES, *sampling.SUITES]
