"""Fixtures that let the real SGLang run with no GPU. Import it only where SGLang is installed."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization import marlin_utils
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel

from support import engines

VERSION = engines.require_plugin("sglang")


@pytest.fixture(scope="module", autouse=True)
def plugins():
    load_plugins()


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """So that SGLang chooses the methods that it would on a GPU."""
    for module in (torch.cuda, marlin_utils):
        monkeypatch.setattr(module, "get_device_capability", lambda *_: (9, 0))
    for module in (awq, marlin_utils):
        monkeypatch.setattr(module, "_is_cuda", True, raising=False)


@pytest.fixture
def configure():
    """Sets the server's arguments, and this process's place among the ranks, until the test ends."""
    with ExitStack() as stack:

        def set_up(rank=0, ranks=1, is_expert_parallel=False, **arguments):
            stack.enter_context(get_context().override_server_args(**arguments))
            sizes = {"tp_size": ranks, "attn_tp_size": ranks, "attn_dcp_size": 1}
            split, whole = ("ep", "tp") if is_expert_parallel else ("tp", "ep")
            sizes |= {f"moe_{split}_size": ranks, f"moe_{split}_rank": rank}
            sizes |= {f"moe_{whole}_size": 1, f"moe_{whole}_rank": 0}
            if VERSION >= (1, 0):
                group = SimpleNamespace(world_size=ranks, rank_in_group=rank)
                sizes |= {"tp_group": group, "attn_tp_rank": rank}
            stack.enter_context(get_parallel().override(tp_rank=rank, attn_dcp_rank=0, **sizes))

        yield set_up
