"""Contract, point 1: every case of every op is right, element by element, against float64."""

import pytest

from cases import CASES
from oracles import assert_right
from support import backends


def runs():
    for case in CASES:
        for name in ["cuda"] if case.large else backends.NAMES:
            marks = [pytest.mark.cuda, *[pytest.mark.sanitize] * case.sanitize] if name == "cuda" else []
            yield pytest.param(name, case, id=f"{name}-{case}", marks=marks)


@pytest.mark.parametrize(("backend", "case"), list(runs()), indirect=["backend"])
def test_right(backend, case):
    assert_right(backend, case.op, case.args())
