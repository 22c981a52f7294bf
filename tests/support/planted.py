"""The check that a bound catches a planted fault."""

import pytest

import decodeops
from oracles import expectations
from support.registry import run


def assert_caught(op, args, faults, result=0):
    """Changes the arguments as a faulty kernel would in effect, and holds a result to the true ones."""
    expected = expectations(op, args)[result]
    faulty = run(decodeops, op, args | faults)[result]
    with pytest.raises(AssertionError, match="elements are wrong"):
        expected.check(faulty)
