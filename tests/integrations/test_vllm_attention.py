"""The plugin's attention, through vLLM's own layers."""

# ruff: noqa: E402  The engine is imported only if it is there

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from support import deepseek, engines
from support.tensors import BF16, E4M3, Random, assert_same_bits

VERSION = engines.require_plugin("vllm")

from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention, mla_attention
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import flash_attn

from decodeops.integrations.vllm import attention, mla
from support.vllm_setup import (
    BATCHES,
    BLOCK,
    HEAD_SIZE,
    HEADS,
    KV_HEADS,
    PAGES,
    common_metadata,
    speculate,
)


class Batch:
    """An attention layer of vLLM's with our back end, and requests of (query tokens, length) in its cache."""

    def __init__(self, config, requests, *, fp8=False, padding=0, **options):
        config.cache_config.cache_dtype = "fp8" if fp8 else "auto"
        config.compilation_config.static_forward_context.clear()
        self.layer = Attention(
            HEADS, HEAD_SIZE, 0.3, KV_HEADS, cache_config=config.cache_config, prefix="layers.0.attn",
            attn_backend=attention.DecodeopsBackend, **options,
        )  # fmt: skip
        if fp8:
            self.layer._q_scale, self.layer._k_scale, self.layer._v_scale = torch.tensor([0.5, 0.25, 3])
        is_old = hasattr(self.layer, "get_kv_cache_spec")
        spec = self.layer.get_kv_cache_spec(config) if is_old else self.layer.get_kv_cache_config(config).spec
        self.builder = attention.DecodeopsMetadataBuilder(
            spec, ["layers.0.attn"], config, torch.device("cpu")
        )

        random, self.common = Random(), common_metadata(requests, padding)
        tokens, pages = self.common.num_actual_tokens, self.common.block_table_tensor.numel()
        cache = random.normal((pages, BLOCK, KV_HEADS, 2 * HEAD_SIZE), BF16).transpose(1, 2)
        self.cache = cache.to(E4M3).view(torch.uint8) if fp8 else cache
        self.q = random.normal((tokens, 2 * HEADS, HEAD_SIZE), BF16)[:, :HEADS] / 4

    def run(self, monkeypatch, *, stock=False, metadata=None):
        """The output, and how many of its tokens came from FlashAttention."""
        calls = []

        def kernel(**arguments):
            calls.append(len(arguments["q"]))
            plain_flash_attention(**arguments)

        monkeypatch.setattr(flash_attn, "flash_attn_varlen_func", kernel, raising=False)
        metadata = metadata or self.builder.build(0, self.common)
        metadata = replace(metadata, ours=None, rest=None) if stock else metadata
        out = torch.zeros_like(self.q)
        self.layer.impl.forward(self.layer, self.q, None, None, self.cache, metadata, out)
        return out, sum(calls)


def plain_flash_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, **options):
    """What vLLM's `flash_attn_varlen_func` computes."""
    assert q.dtype == k.dtype and options["scheduler_metadata"] is None
    for b, length in enumerate(seqused_k.tolist()):
        rows = slice(*cu_seqlens_q[b : b + 2].tolist())
        keys, values = (
            (cache.float()[block_table[b]].flatten(0, 1)[:length] * options[scale][b, :, None])
            .repeat_interleave(HEADS // KV_HEADS, dim=1)
            for cache, scale in ((k, "k_descale"), (v, "v_descale"))
        )  # fmt: skip
        logits = torch.einsum("thd,shd->hts", q[rows].float() * options["q_descale"][b, 0], keys)
        logits = logits * options["softmax_scale"]
        if cap := options["softcap"]:
            logits = cap * torch.tanh(logits / cap)
        distance = torch.arange(length - logits.shape[1], length)[:, None] - torch.arange(length)
        if options["alibi_slopes"] is not None:
            logits = logits - options["alibi_slopes"][:, None, None] * distance
        if options["causal"]:
            logits = logits.masked_fill(distance < 0, -torch.inf)
        if (earlier := options["window_size"][0]) >= 0:
            logits = logits.masked_fill(distance > earlier, -torch.inf)
        sinks = torch.full((HEADS,), -torch.inf) if options["s_aux"] is None else options["s_aux"]
        total = torch.logaddexp(logits.logsumexp(dim=2), sinks[:, None])
        out[rows] = torch.einsum("hts,shd->thd", (logits - total[..., None]).exp(), values)


OPTIONS = {
    "plain": {},
    "fp8": {"fp8": True},
    "window": {"per_layer_sliding_window": 9},
    "soft-cap": {"logits_soft_cap": 0.7},
    "alibi": {"alibi_slopes": [0.5, 0.25, 0.1, 0.05]},
    "sinks": {"sinks": torch.tensor([3.0, 2, 1, 0])},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("drafts", "requests", "padding", "stock_tokens"), BATCHES.values(), ids=BATCHES)
def test_attention_is_flash_attentions(
    vllm_config, monkeypatch, fallbacks, options, drafts, requests, padding, stock_tokens
):
    monkeypatch.setattr(flash_attn, "flash_attn_supports_sinks", lambda: True, raising=False)
    monkeypatch.setattr(
        flash_attn, "flash_attn_supports_kv_cache_dtype", lambda *_, **__: True, raising=False
    )
    speculate(vllm_config, drafts)
    batch = Batch(vllm_config, requests, padding=padding, **options)
    if "fp8" in options:  # Values that FlashAttention's FP8 query holds
        batch.q = (batch.q * 2).to(E4M3).to(BF16) / 2
        assert not batch.layer.impl.supports_quant_query_input
    (out, tokens), (expected, _) = batch.run(monkeypatch), batch.run(monkeypatch, stock=True)
    torch.testing.assert_close(out, expected, rtol=2**-7, atol=1e-4)
    assert tokens == stock_tokens and fallbacks() == []


@pytest.mark.parametrize("fp8", [False, True])
def test_a_scale_that_is_set_late_reaches_both_kernels(vllm_config, monkeypatch, fp8):
    """The Transformers models set it in their forward pass."""
    monkeypatch.setattr(
        flash_attn, "flash_attn_supports_kv_cache_dtype", lambda *_, **__: True, raising=False
    )
    batch = Batch(vllm_config, [(1, 40), (9, 30)], fp8=fp8)
    batch.q = (batch.q * 2).to(E4M3).to(BF16)
    expected, _ = batch.run(monkeypatch)
    batch.q, batch.layer.impl.scale = batch.q / 2, batch.layer.impl.scale * 2
    torch.testing.assert_close(batch.run(monkeypatch)[0], expected)


def test_captured_metadata_follows_vllms_buffers(vllm_config, monkeypatch):
    speculate(vllm_config, 1)
    batch = Batch(vllm_config, [(2, 2), (2, 2), (2, 2)])
    assert batch.builder.get_cudagraph_support(vllm_config, None) == AttentionCGSupport.UNIFORM_BATCH
    captured = batch.builder.build_for_cudagraph_capture(batch.common)
    batch.common.seq_lens.copy_(torch.tensor([100, 33, 0]))
    batch.common.query_start_loc[-1] = 4
    batch.common.block_table_tensor.copy_(batch.common.block_table_tensor.flip(0))
    assert_same_bits(batch.run(monkeypatch, metadata=captured)[0], batch.run(monkeypatch)[0])


def test_batch_invariance_puts_every_token_on_one_kernel(vllm_config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    calls, op = [], attention.gqa_paged_decode_out
    monkeypatch.setattr(attention, "gqa_paged_decode_out", lambda *a, **k: calls.append(k) or op(*a, **k))
    batch = Batch(vllm_config, [(1, 40), (70, 100), (32, 32), (1, 1)], per_layer_sliding_window=50)
    out, stock_tokens = batch.run(monkeypatch)
    torch.testing.assert_close(out, batch.run(monkeypatch, stock=True)[0], rtol=2**-7, atol=1e-4)
    assert stock_tokens == 0 and [call["batch_invariant"] for call in calls] == [True]


def test_unsupported_attention_is_flash_attentions_and_logged_once(vllm_config, monkeypatch, fallbacks):
    batch = Batch(vllm_config, [(1, 40), (1, 17)])
    batch.common.causal = False
    assert [batch.run(monkeypatch)[1] for _ in range(2)] == [2, 2]
    (line,) = fallbacks()
    assert "not causal" in line


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("drafts", "requests", "padding", "stock_tokens"), BATCHES.values(), ids=BATCHES)
def test_mla_is_attention_over_the_expanded_cache(
    vllm_config, tmp_path, monkeypatch, fallbacks, drafts, requests, padding, stock_tokens, fp8, invariant
):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda _: MagicMock())
    monkeypatch.setattr(mla_attention, "build_mla_chunked_context_metadata", MagicMock())
    monkeypatch.setattr(parallel_state, "_DCP", SimpleNamespace(world_size=1, rank_in_group=0))
    monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
    monkeypatch.setattr(mla_attention, "PIN_MEMORY", False, raising=False)
    monkeypatch.setattr(torch, "get_default_dtype", lambda: BF16)
    path = deepseek.write_config(tmp_path, None)
    vllm_config.model_config = configs.ModelConfig(
        path, skip_tokenizer_init=True, max_model_len=BLOCK * PAGES
    )
    vllm_config.cache_config.cache_dtype = "fp8" if fp8 else "auto"
    speculate(vllm_config, drafts)

    random, common = Random(), common_metadata(requests, padding)
    expand = linear.ColumnParallelLinear(512, HEADS * 256, bias=False, params_dtype=BF16)
    expand.weight.data = random.normal(expand.weight.shape, BF16) / 32
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
    layer = mla_attention.MLAAttention(
        HEADS, 0.05, **sizes, q_lora_rank=None, kv_b_proj=expand, cache_config=vllm_config.cache_config,
        prefix="layers.0.attn", attn_backend=mla.MlaBackend,
    )  # fmt: skip
    layer.process_weights_after_loading(*[BF16] if VERSION < (0, 36) else [])
    layer._k_scale, prefilled = torch.tensor(0.5 if fp8 else 1), []
    layer.impl.forward_mha = lambda q, *_, **__: prefilled.append(len(q))
    spec = SimpleNamespace(block_size=BLOCK, dcp_sharded=False)
    metadata = mla.MlaMetadataBuilder(spec, ["layers.0.attn"], vllm_config, torch.device("cpu")).build(
        0, common
    )

    cache = random.normal((common.block_table_tensor.numel(), BLOCK, 576), E4M3 if fp8 else BF16)
    q = random.normal((common.num_actual_tokens, HEADS, 192), BF16)
    out = q.new_zeros(len(q), HEADS * 128)
    layer.forward_impl(q, q, q, cache.view(torch.uint8) if fp8 else cache, metadata, output=out)
    assert sum(prefilled) == (0 if invariant else stock_tokens) and fallbacks() == []

    rows = [(b, length - later) for b, (count, length) in enumerate(requests) for later in range(count)[::-1]]
    for token, (b, length) in enumerate(rows[: len(rows) - sum(prefilled)]):
        cached = cache.float()[common.block_table_tensor[b]].flatten(0, 1)[:length] * layer._k_scale
        keys, values = (cached[:, :512] @ expand.weight.float().T).view(length, HEADS, 256).chunk(2, dim=2)
        keys = torch.cat([keys, cached[:, None, 512:].expand(-1, HEADS, -1)], dim=2)
        weights = (torch.einsum("hd,shd->hs", q[token].float(), keys) * 0.05).softmax(dim=1)
        expected = torch.einsum("hs,shd->hd", weights, values).flatten()
        assert (out[token] - expected).norm() < 2**-6 * expected.norm()
