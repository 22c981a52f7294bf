"""vLLM on CPU tensors: only its CUDA kernels and its view of the GPU are faked. Importing this needs vLLM."""

import contextlib
from types import SimpleNamespace

import torch
from vllm import _custom_ops
from vllm import config as configs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn

from support import engines
from support.tensors import E4M3, Random

HEADS, KV_HEADS, HEAD_SIZE, BLOCK, PAGES = 4, 2, 32, 16, 8
BATCHES = {  # Draft tokens, requests, padding rows, and the tokens that FlashAttention must get
    "decode": (0, [(1, 1), (1, 17), (1, 128)], 0, 0),
    "padded": (0, [(1, 5), (1, 17), (1, 70)], 1, 0),
    "mixed": (0, [(1, 40), (1, 17), (3, 50), (40, 40)], 0, 43),
    "prefill": (0, [(7, 7), (40, 90)], 0, 47),
    "drafts": (3, [(4, 40), (4, 17)], 2, 0),
    "mixed-drafts": (3, [(4, 40), (1, 17), (2, 50), (5, 40)], 0, 5),
}


def model_config(folder, quantization=None, flag=None):
    path = engines.write_config(folder, quantization)
    return configs.ModelConfig(path, skip_tokenizer_init=True, quantization=flag, max_model_len=BLOCK * PAGES)


@contextlib.contextmanager
def config_on_hopper(folder, monkeypatch):
    load_general_plugins()
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())  # It would take a minute
    config = configs.VllmConfig(device_config=configs.DeviceConfig("cpu"))
    config.model_config, config.cache_config.block_size = model_config(folder), BLOCK
    config.kernel_config.linear_backend = "marlin"
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
    monkeypatch.setattr(
        type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(9, 0)
    )
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    with configs.set_current_vllm_config(config):
        yield config


def with_kernels_for(kind, config, monkeypatch):
    """So that vLLM chooses the kernels that it would on Hopper for such weights, without DeepGEMM."""
    config.kernel_config.moe_backend = "marlin" if kind in (*engines.CONFIGS, engines.MIXED) else "triton"
    if kind in engines.FP8_CONFIGS:
        config.kernel_config.linear_backend = "triton" if kind == "fp8-blocks" else "cutlass"
    elif kind == engines.MIXED:
        config.kernel_config.linear_backend = "auto"
        monkeypatch.setattr(torch.ops._C, "cutlass_scaled_mm_supports_fp4", lambda _: False, raising=False)
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(type(current_platform), "supports_fp8", lambda *_: True)
    monkeypatch.setattr(type(current_platform), "num_compute_units", lambda *_: 132)
    for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        monkeypatch.setattr(_custom_ops, query, lambda _: True)
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(E4M3), scale))


def common_metadata(requests, padding=0):
    counts, lengths = torch.tensor(requests + [(0, 0)] * padding).T
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
    tokens = int(starts[-1] + padding * counts[0])
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths.int(),
        seq_lens_cpu_upper_bound=lengths.int(),
        num_reqs=len(counts),
        num_actual_tokens=tokens,
        max_query_len=int(counts.max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=Random("table").permutation(len(counts) * PAGES).view(-1, PAGES).int(),
        slot_mapping=torch.full((tokens,), -1),
    )


def speculate(config, tokens):
    config.speculative_config = SimpleNamespace(
        num_speculative_tokens=tokens,
        parallel_drafting=False,
        max_num_new_slots_for_drafting=0,
        enable_adaptive_verification=False,
        method="ngram",
        draft_lm_head_quantization=None,
        uses_target_hidden_states=False,
        prefill_skip_draft_verification=False,
    )
