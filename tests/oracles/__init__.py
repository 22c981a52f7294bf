"""What each op must give: its reference's float64 result, and how far each element may lie from it."""

from oracles import activation, attention, gemv, norm, quantize, rope, sampling, speculative
from support.registry import run

FAMILIES = (attention, gemv, quantize, norm, activation, rope, sampling, speculative)
ORACLES = {op: oracle for family in FAMILIES for op, oracle in family.ORACLES.items()}


def expectations(op, args):
    """An `Expected` for each result of the op. Call it before an op that writes to its arguments."""
    if not op.endswith("_out"):
        return ORACLES[op](**args)
    inputs = {name: value for name, value in args.items() if name not in ("out", "lse")}
    expected = expectations(op.removesuffix("_out"), inputs)
    return expected[:1] if args["lse"] is None else expected


def assert_matches(results, expected):
    for result, expectation in zip(results, expected, strict=True):
        expectation.check(result)


def assert_right(backend, op, args):
    expected = expectations(op, args)
    results = run(backend, op, args)
    assert_matches(results, expected)
    return results
