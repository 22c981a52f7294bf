"""The order of the sum is fixed, so every byte is. test_all_reduce.py holds that sum to float64."""

from decodeops import reference
from oracles.expected import Expected
from support.tensors import Copier


def all_reduce(x, buffers, faults, **options):
    x, buffers, faults = Copier("cpu")((x, buffers, faults))
    reference.all_reduce(x, buffers, faults, **options)
    results = {"x": x, **{f"buffers[{i}]": buffer for i, buffer in enumerate(buffers)}, "faults": faults}
    return [Expected(name, value, value.dtype) for name, value in results.items()]


ORACLES = {"all_reduce": all_reduce}
