"""The benchmark's suites compare different things."""

import re

from benchmark.cases.gemv import SUITES
from support.backends import ROOT


def test_cublas_is_not_timed_against_itself():
    most_rows = int(re.search(r"kMost16BitRows = (\d+)", (ROOT / "csrc/gemv/many_rows.h").read_text())[1])
    rows = {case.m for suite in SUITES if suite.name.startswith("bf16-") for case in suite.cases}
    assert max(rows) <= most_rows
