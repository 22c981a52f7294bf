"""The plugin inside vLLM, on CPU tensors. Only its CUDA kernels and its view of the GPU are faked."""

# ruff: noqa: E402  The engine is imported only if it is there

import inspect
import pickle
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from support import deepseek, engines
from support.tensors import BF16, E4M3, Random, assert_same_bits

VERSION = engines.require_plugin("vllm")

from vllm import _custom_ops
from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.layers.attention import Attention, mla_attention
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from decodeops.integrations.vllm import attention, experts, mla, register, selector

HEADS, KV_HEADS, HEAD_SIZE, BLOCK, PAGES = 4, 2, 32, 16, 8


@pytest.fixture(scope="module", autouse=True)
def plugins():
    from vllm import ModelRegistry
    from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
    from vllm.model_executor.models.llama import LlamaForCausalLM

    for model in (LlamaForCausalLM, DeepseekV3ForCausalLM):  # Or a subprocess would inspect it
        ModelRegistry.register_model(model.__name__, model)
    load_general_plugins()


def model_config(folder, quantization=None, flag=None):
    path = engines.write_config(folder, quantization)
    return configs.ModelConfig(path, skip_tokenizer_init=True, quantization=flag, max_model_len=BLOCK * PAGES)


@pytest.fixture
def vllm_config(tmp_path, monkeypatch):
    config = configs.VllmConfig(device_config=configs.DeviceConfig("cpu"))
    config.model_config, config.cache_config.block_size = model_config(tmp_path), BLOCK
    config.kernel_config.linear_backend = "marlin"
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
    monkeypatch.setattr(
        type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(9, 0)
    )
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    with configs.set_current_vllm_config(config):
        yield config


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


def speculate(config, tokens):
    config.speculative_config = SimpleNamespace(
        num_speculative_tokens=tokens, parallel_drafting=False, max_num_new_slots_for_drafting=0
    )


OPTIONS = {
    "plain": {},
    "fp8": {"fp8": True},
    "window": {"per_layer_sliding_window": 9},
    "soft-cap": {"logits_soft_cap": 0.7},
    "alibi": {"alibi_slopes": [0.5, 0.25, 0.1, 0.05]},
    "sinks": {"sinks": torch.tensor([3.0, 2, 1, 0])},
}
BATCHES = {  # Draft tokens, requests, padding rows, and the tokens that FlashAttention must get
    "decode": (0, [(1, 1), (1, 17), (1, 128)], 0, 0),
    "padded": (0, [(1, 5), (1, 17), (1, 70)], 1, 0),
    "mixed": (0, [(1, 40), (1, 17), (3, 50), (40, 40)], 0, 43),
    "prefill": (0, [(7, 7), (40, 90)], 0, 47),
    "drafts": (3, [(4, 40), (4, 17)], 2, 0),
    "mixed-drafts": (3, [(4, 40), (1, 17), (2, 50), (5, 40)], 0, 5),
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


@pytest.mark.parametrize("feature", ["not causal", "speculation"])
def test_unsupported_attention_is_flash_attentions_and_logged_once(
    vllm_config, monkeypatch, fallbacks, feature
):
    speculate(vllm_config, 32 if feature == "speculation" else 0)
    batch = Batch(vllm_config, [(1, 40), (1, 17)])
    batch.common.causal = feature != "not causal"
    assert [batch.run(monkeypatch)[1] for _ in range(2)] == [2, 2]
    (line,) = fallbacks()
    assert feature in line


@pytest.mark.parametrize(
    ("layer", "chosen", "reason"),
    [
        ({"head_size": 128}, attention.DecodeopsBackend, None),
        ({"use_mla": True}, mla.MlaBackend, None),
        ({"use_mla": True, "kv_cache_dtype": "fp8", "use_batch_invariant": True}, mla.MlaBackend, None),
        ({"use_mla": True, "head_size": 320}, None, "head_size"),
        ({"use_mla": True, "use_sparse": True}, None, "sparse"),
        ({"use_mla": True, "drafts": 32}, None, "speculation"),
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


@pytest.fixture
def quant_config(vllm_config, tmp_path, monkeypatch):
    def make(quantization, rank=0, flag="decodeops"):
        monkeypatch.setattr(
            parallel_state, "_TP", SimpleNamespace(world_size=engines.RANKS, rank_in_group=rank)
        )
        config = get_quant_config(model_config(tmp_path, quantization, flag), configs.LoadConfig())
        config = pickle.loads(pickle.dumps(config))  # As it reaches a worker
        config.packed_modules_mapping = {
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }
        return config

    return make


@pytest.fixture
def make_layer(quant_config):
    def make(quantization, name, rank=0, flag="decodeops"):
        if quantization.get("desc_act") and VERSION >= (0, 36):
            pytest.skip("this vLLM refuses activation order")
        return engines.make_layer(linear, quant_config(quantization, rank, flag), name)

    return make


@pytest.mark.parametrize("rank", range(engines.RANKS))
@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", engines.CONFIGS)
def test_shards_run_on_the_gemvs(make_layer, fallbacks, kind, name, rank):
    if (kind, name) == ("gptq-reordered", "mlp.down_proj"):
        pytest.skip("vLLM keeps this one")
    layer = make_layer(engines.CONFIGS[kind], name, rank)
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, name, rank))
    assert fallbacks() == [] and not layer.packed.batch_invariant


@pytest.mark.parametrize("kind", ["gptq", "modelopt"])
def test_one_trace_of_a_layer_serves_every_batch_size(make_layer, kind):
    """vLLM compiles a model once, and never checks the guards."""
    layer, graphs = make_layer(engines.CONFIGS[kind], "self_attn.qkv_proj"), []
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, "self_attn.qkv_proj", 0))
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (300, 2, 65):
        x = Random().normal((rows, engines.INPUTS), BF16)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same_bits(compiled(x)[0], layer(x)[0])
    assert len(graphs) == 1


def test_offloaded_layers_stay_vllms(vllm_config, make_layer, fallbacks):
    vllm_config.offload_config.uva.cpu_offload_gb = 1
    layer = make_layer(engines.CONFIGS["gptq"], "mlp.down_proj")
    assert "process_weights_after_loading" not in vars(layer.quant_method)
    (line,) = fallbacks()
    assert "offloading" in line


def test_batch_invariance_reaches_the_gemvs(make_layer, monkeypatch):
    layer = make_layer(engines.CONFIGS["gptq"], "mlp.down_proj")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engines.assert_takes_over(layer, *engines.load_shard(layer, "gptq", "mlp.down_proj", 0))
    assert layer.packed.batch_invariant


@pytest.mark.parametrize(
    ("quantization", "flag", "reasons"),
    [
        (engines.CONFIGS["gptq-reordered"], "decodeops", ["activation-order"]),
        (engines.EIGHT_BITS, "decodeops", ["bits=8"]),
        (engines.CONFIGS["gptq"], None, []),
    ],
    ids=["reordered-rows", "8-bit", "no-flag"],
)
def test_other_layers_stay_vllms(make_layer, monkeypatch, fallbacks, quantization, flag, reasons):
    layer, repacked = make_layer(quantization, "mlp.down_proj", flag=flag), []
    method = layer.quant_method
    monkeypatch.setattr(method.kernel, "process_weights_after_loading", repacked.append)
    method.process_weights_after_loading(layer)
    assert repacked == [layer] and layer.quant_method is method and layer.qweight.numel()
    assert all(reason in line for reason, line in zip(reasons, fallbacks(), strict=True))


def test_other_checkpoints_stay_vllms(tmp_path, fallbacks):
    assert model_config(tmp_path, {"quant_method": "torchao"}, "decodeops").quantization == "torchao"
    (line,) = fallbacks()
    assert "torchao checkpoints" in line


@pytest.fixture
def fp8_gpu(vllm_config, monkeypatch):
    """So that vLLM chooses the FP8 kernels that it would on Hopper, without DeepGEMM."""
    vllm_config.kernel_config.moe_backend = "triton"
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(type(current_platform), "supports_fp8", lambda *_: True)
    for query in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        monkeypatch.setattr(_custom_ops, query, lambda _: True)
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(E4M3), scale))


@pytest.mark.parametrize("rank", range(engines.RANKS))
@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", engines.FP8_CONFIGS)
def test_fp8_shards_decode_on_the_gemv(fp8_gpu, vllm_config, make_layer, fallbacks, kind, name, rank):
    vllm_config.kernel_config.linear_backend = "triton" if kind == "fp8-blocks" else "cutlass"
    layer = make_layer(engines.FP8_CONFIGS[kind], name, rank)
    engines.assert_shares_fp8(layer, *engines.load_shard(layer, kind, name, rank))
    assert fallbacks() == []


@pytest.fixture
def make_experts(fp8_gpu, vllm_config, quant_config):
    def make(kind, rank=0, flag="decodeops", **options):
        vllm_config.compilation_config.static_forward_context.clear()
        config = quant_config(engines.FP8_CONFIGS.get(kind), rank, flag)
        factory = fused_moe.FusedMoEFactory if VERSION >= (0, 36) else fused_moe.FusedMoE
        layer = factory(
            engines.EXPERTS, engines.TOP_K, engines.INPUTS, engines.EXPERT_SIZE, params_dtype=BF16,
            quant_config=config, dp_size=1, pcp_size=1, prefix="model.layers.0.mlp.experts", **options,
        ).routed_experts  # fmt: skip
        matrices = engines.load_experts(layer, kind)
        layer.quant_method.process_weights_after_loading(layer)
        return layer, matrices

    return make


@pytest.mark.parametrize("is_expert_parallel", [False, True])
@pytest.mark.parametrize("kind", [None, "fp8-blocks"])
def test_the_ranks_experts_sum_to_the_layer(vllm_config, make_experts, fallbacks, kind, is_expert_parallel):
    vllm_config.parallel_config.enable_expert_parallel = is_expert_parallel
    layers, (matrices, _) = zip(*(make_experts(kind, rank) for rank in range(engines.RANKS)), strict=True)
    assert len(layers[1].w2_weight) == engines.EXPERTS // (engines.RANKS if is_expert_parallel else 1)
    tokens = engines.routed_tokens(9)
    engines.assert_ranks_sum_to_the_experts([x.forward_modular(*tokens) for x in layers], matrices, *tokens)
    assert fallbacks() == []


@pytest.mark.parametrize("invariant", [False, True])
def test_a_large_batch_has_vllms_experts_unless_it_is_invariant(make_experts, monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    (layer, _), calls = make_experts("fp8-blocks"), []
    layer.quant_method.moe_kernel.impl.apply = lambda **_: calls.append("vLLM")
    monkeypatch.setattr(
        experts, "expert_layer", lambda *_, **options: calls.append(options["batch_invariant"])
    )
    for tokens in (64, 65):
        layer.forward_modular(*engines.routed_tokens(tokens))
    assert calls == ([True, True] if invariant else [False, "vLLM"])


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("fp8-blocks", {"flag": None}, None),
        ("fp8-rows", {}, "scales of"),
        (None, {"activation": "gelu"}, "gelu"),
        (None, {"swiglu_limit": 10.0}, "clamp"),
        (None, {"has_bias": True}, "bias"),
        (None, {"apply_router_weight_on_input": True}, "on the input"),
    ],
)
def test_other_experts_stay_vllms(make_experts, fallbacks, kind, options, reason):
    layer, _ = make_experts(kind, **options)
    assert "apply" not in vars(layer.quant_method.moe_kernel)
    assert [reason in line for line in fallbacks()] == ([True] if reason else [])
