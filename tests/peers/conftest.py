"""Cross-checks with other libraries. Each is skipped where its library is not installed."""

import pytest


@pytest.fixture
def sgl():
    return pytest.importorskip("sgl_kernel")
