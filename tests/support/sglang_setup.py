"""Fixtures that let the real SGLang run with no GPU. Import it only where SGLang is installed."""

import importlib
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.quantization import fp8, marlin_utils, modelopt_quant, utils
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel

import decodeops
from support import engines
from support.tensors import BF16, E4M3, Random

VERSION = engines.require_plugin("sglang")
SLOTS = 64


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
    for module in (fp8, utils):
        monkeypatch.setattr(module, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(E4M3), scale))
    monkeypatch.setattr(modelopt_quant, "swizzle_blockscale", torch.zeros_like)
    monkeypatch.setattr(modelopt_quant, "_worker_device_capability", lambda: (9, 0), raising=False)
    monkeypatch.setattr(modelopt_quant, "is_cuda", lambda: True)
    monkeypatch.setattr(modelopt_quant, "get_device_capability", lambda: (9, 0))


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


def make_runner(folder, arguments, pool=None, window=None):
    config, has_mla = ModelConfig(engines.write_config(folder)), isinstance(pool, MLATokenToKVPool)
    config.attention_arch = AttentionArch.MLA if has_mla else AttentionArch.MHA
    dtype, page_size = (pool.dtype, pool.page_size) if pool else (BF16, 1)
    pages = Random("pages").permutation(SLOTS // page_size).view(2, -1, 1) + 1
    slots = (pages * page_size + torch.arange(page_size)).flatten(1).int()
    return SimpleNamespace(
        model_config=config,
        server_args=arguments,
        req_to_token_pool=SimpleNamespace(size=4, req_to_token=slots),
        token_to_kv_pool=pool,
        token_to_kv_pool_allocator=None,
        kv_cache_dtype=dtype,
        kv_cache_dtype_str="fp8_e4m3" if dtype == E4M3 else "auto",
        page_size=page_size,
        sliding_window_size=window,
        use_mla_backend=has_mla,
        ps=SimpleNamespace(attn_cp_size=1, tp_size=1),
        device="cpu",
        gpu_id=0,
        is_draft_worker=False,
    )


@pytest.fixture
def flash_attention(monkeypatch):
    """SGLang's module. The kernels of sgl-kernel need a GPU, so its own only records its calls."""
    name = "sglang.srt.layers.attention.flashattention_backend"
    for missing in ("sgl_kernel", "sgl_kernel.flash_attn"):
        monkeypatch.setitem(sys.modules, missing, mock.Mock(get_scheduler_metadata=None))
    module = importlib.import_module(name)
    monkeypatch.setattr(module, "flash_attn_with_kvcache", mock.Mock(side_effect=lambda q, **_: q))
    for merge in ("merge_state_v2", "merge_state_v2_wrapper"):
        monkeypatch.setattr(module, merge, decodeops.merge_state)
    monkeypatch.setattr(attention_registry, "get_device_capability", lambda: (9, 0))
    return module
