"""Fixtures for the tests of the engines' plugins."""

import pytest

from decodeops.integrations._fallback import _warn_once


@pytest.fixture
def fallbacks(caplog):
    """Gives the lines in which an engine's plugin has said, in this test, what it leaves to the engine."""
    _warn_once.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.name == "decodeops"]


@pytest.fixture
def vllm_config(tmp_path, monkeypatch):
    from support.vllm_setup import config_on_hopper

    with config_on_hopper(tmp_path, monkeypatch) as config:
        yield config
