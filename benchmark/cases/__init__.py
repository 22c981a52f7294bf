"""The cases of each family of ops."""

from benchmark.cases import attention, conversion, gemv, sampling, small_ops, transfer, trees

SUITES = [*attention.SUITES, *gemv.SUITES, *conversion.SUITES, *small_ops.SUITES, *sampling.SUITES]
SUITES += [*trees.SUITES, *transfer.SUITES]
