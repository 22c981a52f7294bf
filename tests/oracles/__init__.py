"""What each op must give: its reference's float64 result, and how far each element may lie from it."""

import torch

from support.families import tables
from support.registry import run, written

ORACLES = {op: oracle for family in tables(__name__, "ORACLES") for op, oracle in family.items()}


def expectations(op, args):
    """An `Expected` for each result of the op. Call it before an op that writes to its arguments."""
    if not op.endswith("_out"):
        return ORACLES[op](**args)
    inputs = {name: value for name, value in args.items() if name not in written(op)}
    expected = expectations(op.removesuffix("_out"), inputs)
    return [one for name, one in zip(written(op), expected, strict=True) if args[name] is not None]


def assert_matches(results, expected):
    for result, expectation in zip(results, expected, strict=True):
        expectation.check(result)


def assert_right(backend, op, args):
    expected = expectations(op, args)
    results = run(backend, op, args)
    assert_matches(results, expected)
    return results


def assert_spoils(backend, op, args, tokens):
    """An attention op gives NaN for these tokens, and is right for the rest."""
    out, lse = assert_right(backend, op, args)
    spoiled = torch.tensor([token in tokens for token in range(len(out))])
    assert out[spoiled].isnan().all()
    assert lse[spoiled].isnan().all()
    assert out[~spoiled].isfinite().all()
