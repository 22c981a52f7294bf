"""How the plugin registers with vLLM, and which back end each kind of layer then gets."""

# ruff: noqa: E402  The engine is imported only if it is there

import inspect

import pytest

from support import engines
from support.tensors import BF16

engines.require_plugin("vllm")

from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from decodeops.integrations.vllm import attention, mla, register, selector
from support.vllm_setup import (
    speculate,
)

pytestmark = pytest.mark.usefixtures("vllm_config")


def test_registering_twice_changes_nothing(fallbacks):
    register()
    assert AttentionBackendEnum.CUSTOM.get_class() is selector.Selector
    assert AttentionBackendEnum.FLASH_ATTN.get_class() is flash_attn.FlashAttentionBackend
    assert fallbacks() == []


def test_another_plugins_backend_is_kept(fallbacks):
    ours = AttentionBackendEnum.CUSTOM.get_path()
    register_backend(AttentionBackendEnum.CUSTOM, "theirs.Backend")
    try:
        register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "theirs.Backend"
    finally:
        register_backend(AttentionBackendEnum.CUSTOM, ours)
    assert len(fallbacks()) == 1


@pytest.mark.parametrize(
    ("ours", "method"),
    [
        (attention.DecodeopsImpl, "forward"),
        (attention.DecodeopsMetadataBuilder, "__init__"),
        (attention.DecodeopsMetadataBuilder, "build"),
        (mla.MlaImpl, "forward_mqa"),
        (mla.MlaMetadataBuilder, "build"),
    ],
)
def test_signatures_are_vllms(ours, method):
    own, inherited = (inspect.signature(getattr(each, method)).parameters for each in ours.__mro__[:2])
    assert list(own) == list(inherited)


@pytest.mark.parametrize(
    ("layer", "chosen", "reason"),
    [
        ({"head_size": 128}, attention.DecodeopsBackend, None),
        ({"use_mla": True}, mla.MlaBackend, None),
        ({"use_mla": True, "kv_cache_dtype": "fp8", "use_batch_invariant": True}, mla.MlaBackend, None),
        ({"use_mla": True, "head_size": 320}, mla.MlaBackend, None),
        ({"use_mla": True, "head_size": 192}, None, "head_size"),
        ({"use_mla": True, "use_sparse": True}, None, "sparse"),
        ({"use_mla": True, "drafts": 32}, mla.MlaBackend, None),
    ],
)
def test_the_flag_gives_each_kind_of_layer_its_backend(
    vllm_config, monkeypatch, fallbacks, layer, chosen, reason
):
    layer = {"head_size": 576, "dtype": BF16, "kv_cache_dtype": "auto", "block_size": None} | layer
    speculate(vllm_config, layer.pop("drafts", 0))
    monkeypatch.setattr(type(current_platform), "get_attn_backend_cls", lambda *_: "vllms.OwnChoice")
    custom, fields = AttentionBackendEnum.CUSTOM.get_class(), AttentionSelectorConfig(**layer)._asdict()
    assert custom.validate_configuration(device_capability=DeviceCapability(9, 0), **fields) == []
    assert custom.full_cls_name() == (chosen.full_cls_name() if chosen else ("vllms", "OwnChoice"))
    assert [reason in line for line in fallbacks()] == ([True] if reason else [])
