"""`DECODEOPS=1` in the real vLLM, on CPU tensors: its own loader, models and forward context."""

# ruff: noqa: E402  The engine is imported only if it is there

import contextlib
import logging
import math
from types import SimpleNamespace

import pytest
import torch

from support import engines, sparse_step, whole_steps
from support.pretrained import load
from support.tensors import BF16, E4M3, F16, F32, Random, assert_same_bits

VERSION = engines.require_plugin("vllm")

from vllm import config as configs
from vllm import envs
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.utils import torch_utils
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface
from vllm.v1.attention import selector
from vllm.v1.attention.backends import flash_attn, gdn_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

import decodeops
from decodeops import check, cli
from decodeops.integrations.vllm import attention, mla, register, switch
from support.vllm_setup import BLOCK, PAGES, common_metadata, speculate, with_kernels_for

PIECEWISE = configs.CUDAGraphMode.PIECEWISE


@pytest.fixture(autouse=True)
def switched_on(vllm_config, monkeypatch):
    """Until the test ends."""
    monkeypatch.setenv("DECODEOPS", "1")
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    hooks = [(selector, "_cached_get_attn_backend"), (base_loader, "initialize_model")]
    hooks += [(base_loader, "process_weights_after_loading")]
    for owner, name in [*hooks, (KVCacheManager, "new_step_starts"), (KVCacheManager, "allocate_slots")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    selector._cached_get_attn_backend.cache_clear()
    choose_backend(monkeypatch, "FLASH_ATTN")
    switch.switch_on.cache_clear()
    register()


def choose_backend(monkeypatch, name):
    path = AttentionBackendEnum[name].get_path()
    monkeypatch.setattr(type(current_platform), "get_attn_backend_cls", lambda *_, **__: path)


class Compiled(Exception):
    """The step has reached the compiled part."""


class Served:
    """A model as vLLM loads it, with a cache. Its compiled part only notes that it was called."""

    def __init__(self, config, checkpoint):
        config.model_config = configs.ModelConfig(
            str(checkpoint.folder), skip_tokenizer_init=True, max_model_len=BLOCK * PAGES
        )
        if config.model_config.quantization:
            config.quant_config = get_quant_config(config.model_config, config.load_config)
        config.cache_config.sliding_window = config.model_config.get_sliding_window()
        config.compilation_config.mode = configs.CompilationMode.NONE
        self.config, self.stock_tokens = config, []
        self.model = model_loader.get_model(vllm_config=config)
        self.model.model.forward = self._stock
        self.layers = [each for each in self.model.modules() if isinstance(each, Attention)]
        first, is_fp8 = self.layers[0], config.cache_config.cache_dtype == "fp8"
        for layer in self.layers:
            shape = 16 * PAGES, BLOCK, layer.num_kv_heads, 2 * layer.head_size
            layer.kv_cache = torch.zeros(shape, dtype=torch.uint8 if is_fp8 else BF16).transpose(1, 2)
        is_old = hasattr(first, "get_kv_cache_spec")
        spec = first.get_kv_cache_spec(config) if is_old else first.get_kv_cache_config(config).spec
        self.builder = first.attn_backend.get_builder_cls()(spec, [first.layer_name], config, "cpu")

    def _stock(self, input_ids, *_, **__):
        self.stock_tokens.append(input_ids.numel())
        raise Compiled

    def step(self, tokens, start=0, padding=0, **context):
        """The logits of [requests, tokens] that follow `start` others, or None from the compiled part."""
        requests, width = tokens.shape
        common = common_metadata([(width, start + width)] * requests, padding)
        positions, size = torch.arange(start, start + width).expand_as(tokens), common.num_actual_tokens
        slots = common.block_table_tensor[:requests].gather(1, positions // BLOCK) * BLOCK + positions % BLOCK
        names, metadata = [layer.layer_name for layer in self.layers], self.builder.build(0, common)
        context["slot_mapping"] = dict.fromkeys(names, whole_steps.padded(slots.flatten(), size, -1))
        ids, positions = (whole_steps.padded(x.flatten(), size) for x in (tokens, positions))
        with (
            contextlib.suppress(Compiled),
            torch.inference_mode(),
            set_forward_context(dict.fromkeys(names, metadata), self.config, **context),
        ):
            hidden = self.model(input_ids=ids, positions=positions, intermediate_tensors=None)
            return self.model.compute_logits(hidden[: tokens.numel()]).unflatten(0, tokens.shape)

    def decode(self, tokens, width=1, padding=0):
        starts = range(0, tokens.shape[1], width)
        return torch.cat([self.step(tokens[:, at : at + width], at, padding) for at in starts], dim=1)


@pytest.fixture
def serve(vllm_config, tmp_path, monkeypatch):
    alone = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    alone.all_reduce = alone.all_gather = alone.gather = lambda x, *_, **__: x
    alone.device_group = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    for group in ("_TP", "_PP", "_EP", "_DP", "_PCP"):
        monkeypatch.setattr(parallel_state, group, alone)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda *_: 0)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    if VERSION >= (0, 36):  # It would change transformers' classes, which are the judges
        borrower = "vllm.model_executor.models.transformers.base.Base"
        monkeypatch.setattr(f"{borrower}._decorate_for_torch_compile", lambda _: None)
    monkeypatch.setattr(
        flash_attn, "flash_attn_supports_kv_cache_dtype", lambda *_, **__: True, raising=False
    )

    def start(family="llama", kind=None, moe_backend=None):
        if kind == "gptq-reordered" and VERSION >= (0, 36):
            pytest.skip("this vLLM refuses activation order")
        with_kernels_for(kind, vllm_config, monkeypatch)
        vllm_config.kernel_config.moe_backend = moe_backend or vllm_config.kernel_config.moe_backend
        checkpoint = whole_steps.write(family, kind, tmp_path)
        return Served(vllm_config, checkpoint), checkpoint

    return start


@pytest.fixture
def report(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "vllm.decodeops")
    records = []
    monkeypatch.setattr(logging.getLogger("vllm.decodeops"), "handle", records.append)
    return lambda: [line.strip() for (record,) in [records] for line in record.getMessage().splitlines()[1:]]


@pytest.mark.parametrize(("family", "kind"), [*whole_steps.CASES, ("mistral", None)])
def test_whole_steps_are_the_models(serve, monkeypatch, report, fallbacks, family, kind):
    served, checkpoint = serve(family, kind)
    calls = whole_steps.count_calls(monkeypatch, "decoder_layers")
    for requests, padding in [(3, 1), (9, 3)]:
        tokens = whole_steps.texts(requests)
        whole_steps.assert_logits_match(served.decode(tokens, padding=padding), checkpoint, tokens)
    assert len(calls) == (0 if kind == "gptq-reordered" else tokens.shape[1]) and served.stock_tokens == []
    assert fallbacks() == [] and not [line for line in report() if "leaves" in line]


@pytest.mark.parametrize(
    ("weights", "like"), [("int4", "compressed"), ("nvfp4", "compressed-nvfp4"), ("fp8", "fp8-rows")]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_vllm_reads_what_the_command_writes(vllm_config, serve, monkeypatch, tmp_path, family, weights, like):
    if (family, weights) == ("llama", "fp8"):
        pytest.skip("vLLM repacks these for Marlin, which needs a GPU")
    source, folder = whole_steps.write(family, None, tmp_path).folder, tmp_path / "packed"
    assert cli.main(["quantize", str(source), str(folder), "--format", weights, "--device", "cpu"]) == 0
    with_kernels_for(like, vllm_config, monkeypatch)
    checkpoint, tokens = whole_steps.Checkpoint(folder, load(folder, dtype=F32)), whole_steps.texts(2)
    whole_steps.assert_logits_match(Served(vllm_config, checkpoint).decode(tokens), checkpoint, tokens)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", None), ("qwen2", "awq"), ("qwen3", "fp8-rows"), ("qwen3_moe", "compressed")],
)
def test_weights_that_a_sleep_has_discarded_are_loaded_again(vllm_config, serve, family, kind):
    (served, _), tokens = serve(family, kind), whole_steps.texts(2, 2)
    model, config, before = served.model, vllm_config.model_config, served.decode(tokens)
    captured = {name: each.data_ptr() for name, each in model.named_parameters()}
    for each in model.parameters():
        each.data.zero_()
    loader = model_loader.get_model_loader(vllm_config.load_config)
    if VERSION >= (0, 36):
        loader.reload_model(vllm_config, config, model)
    else:
        model_loader.reload.initialize_layerwise_reload(model)
        model.load_weights(loader.get_all_weights(config, model))
        model_loader.reload.finalize_layerwise_reload(model, config)
    assert_same_bits(served.decode(tokens), before)
    assert {name: each.data_ptr() for name, each in model.named_parameters()} == captured


def test_the_report_and_the_names(serve, report):
    served, _ = serve("qwen3_moe", "compressed")
    assert report() == [
        "whole decode steps of up to 256 tokens, in decoder_layers up to 4",
        "2 of 2 attention layers",
        "7 of 7 linear layers",
        "2 of 2 layers of experts",
    ]
    assert served.config.model_config.quantization == "compressed-tensors"
    assert served.layers[0].backend == AttentionBackendEnum.FLASH_ATTN
    assert isinstance(served.layers[0].impl, attention.DecodeopsImpl)


@pytest.mark.parametrize("requests", [1, 4])
def test_drafts_are_verified_in_whole_steps(vllm_config, serve, requests):
    speculate(vllm_config, 2)
    (served, checkpoint), tokens = serve(), whole_steps.texts(requests)
    whole_steps.assert_logits_match(served.decode(tokens, width=3, padding=1), checkpoint, tokens)


@pytest.mark.parametrize("requests", [2, 9])
def test_an_fp8_cache_is_written_under_its_scales(vllm_config, serve, monkeypatch, requests):
    vllm_config.cache_config.cache_dtype = "fp8"
    monkeypatch.setattr(flash_attn.FlashAttentionBackend, "supports_kv_cache_dtype", lambda *_: True)
    (served, checkpoint), tokens = serve(), whole_steps.texts(requests)
    served.layers[0]._v_scale.fill_(1 / 16)
    whole_steps.assert_logits_match(served.decode(tokens), checkpoint, tokens, noise=0.05)
    first, second = (
        layer.kv_cache.view(E4M3)[..., layer.head_size :].float().norm() for layer in served.layers
    )
    assert first > 8 * second


def test_other_batches_take_the_compiled_model(serve, fallbacks):
    (served, _), tokens = serve(), whole_steps.texts(17)
    served.step(tokens[:1, :3])  # A prompt
    served.step(tokens[:, :1])  # Too many for 16-bit weights
    served.step(tokens[:2, :1], cudagraph_runtime_mode=PIECEWISE)
    with set_forward_context(None, served.config), pytest.raises(Compiled):  # The profiling run
        served.model(tokens[0], tokens[0])
    assert served.stock_tokens == [3, 17, 2, 6] and fallbacks() == []

    with served.model.model.layers[1].mlp.register_forward_hook(print):
        assert served.step(tokens[:1, :1]) is None
    assert served.step(tokens[:1, :1]) is not None
    served.model.set_aux_hidden_state_layers((1,))
    assert served.step(tokens[:1, :1]) is None
    hook, *capturing = fallbacks()  # vLLM 0.36 captures with hooks
    assert "hook" in hook and ["hidden states" in line for line in capturing] == [True] * (VERSION < (0, 36))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda config: setattr(config.parallel_config, "world_size", 2), "several GPUs"),
        (lambda config: setattr(config, "lora_config", configs.LoRAConfig()), "LoRA"),
        (lambda config: setattr(config.compilation_config, "cudagraph_mode", PIECEWISE), "piecewise"),
    ],
)
def test_a_model_without_whole_steps_keeps_its_16_bit_products(vllm_config, serve, report, change, reason):
    change(vllm_config)
    served, _ = serve()
    assert report()[1] == "9 of 9 linear layers" and reason in report()[2]
    assert served.step(whole_steps.texts(1)[:, :1]) is None

    layer, graphs = served.model.model.layers[0].mlp.down_proj, []
    layer.return_bias = True
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    x = Random().normal((3, layer.input_size), BF16)
    torch.testing.assert_close(compiled(x)[0], x @ layer.weight.T)
    assert "decodeops.gemv" in graphs[0].code


@pytest.mark.parametrize("drafts", [0, 2])
def test_gated_delta_steps_are_vllms(vllm_config, serve, monkeypatch, report, drafts):
    device, random = whole_steps.device_for_triton(monkeypatch, fused_recurrent), Random("delta")
    monkeypatch.setattr(current_platform, "current_device", lambda: "cpu", raising=False)
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")
    served, _ = serve("qwen3_next")
    assert "1 of 1 gated delta layers" in report()
    layer, width = served.model.model.layers[0].linear_attn.to(device, F16), drafts + 1
    shapes = (3 + drafts, layer.conv_dim), (layer.num_v_heads, layer.head_v_dim, layer.head_k_dim)
    speculate(vllm_config, drafts)
    vllm_config.cache_config.mamba_block_size, layer.num_spec = BLOCK * PAGES, drafts
    spec = layer.get_kv_cache_spec(vllm_config)
    conv_bytes, state_bytes = math.prod(shapes[0]) * F16.itemsize, math.prod(shapes[1]) * F32.itemsize
    builder = gdn_attn.GDNAttentionMetadataBuilder(spec, [layer.prefix], vllm_config, torch.device(device))

    def pools():
        """As in vLLM, both states of a request share a page."""
        pages = torch.zeros(16, conv_bytes + state_bytes, dtype=torch.uint8, device=device)
        conv, state = pages.tensor_split([conv_bytes], dim=1)
        return conv.view(F16).unflatten(1, shapes[0]), state.view(F32).unflatten(1, shapes[1])

    calls, ours, stock = whole_steps.count_calls(monkeypatch, "gated_delta_decode"), pools(), pools()
    for accepted in (1, width, max(1, drafts), 1):
        common = common_metadata([(width, 40), (width, 17), (max(1, drafts), 9)], padding=1)
        table = whole_steps.padded(torch.arange(1, 1 + 3 * width).flip(0).view(3, width).int(), 4)
        starts, lengths = common.query_start_loc.to(device), common.seq_lens.to(device)
        common = common.replace(block_table_tensor=table.to(device), query_start_loc=starts, seq_lens=lengths)
        kept = torch.tensor([accepted, 1, min(accepted, 2), 1], dtype=torch.int32, device=device)
        metadata = builder.build(0, common, kept, common.query_start_loc_cpu.diff() - 1)
        metadata.num_actual_tokens = tokens = int(starts[-1]) + (not drafts)
        sizes = layer.conv_dim, layer.num_v_heads, layer.num_v_heads
        inputs, outs = [random.normal((tokens, size), F16).to(device) for size in sizes], []
        for pool, core in [(ours, layer._forward_core), (stock, type(layer)._forward_core.__get__(layer))]:
            layer.kv_cache = pool
            outs.append(inputs[0].new_zeros(tokens, *shapes[1][:2]))
            with torch.inference_mode(), set_forward_context({layer.prefix: metadata}, vllm_config):
                core(*(each.clone() for each in inputs), outs[-1])
        whole_steps.assert_close_in_norm([outs[0], *ours], [outs[1], *stock])
    assert len(calls) == 4


@pytest.mark.parametrize("backend", ["triton", "marlin"])
def test_gpt_osss_experts_are_the_models(vllm_config, serve, monkeypatch, report, backend):
    def route(hidden_states, router_logits, **_):  # vLLM's kernel needs a GPU
        return decodeops.moe_route(router_logits, 4, renormalize=True)

    monkeypatch.setattr(flash_attn, "flash_attn_supports_sinks", lambda: True, raising=False)
    served, checkpoint = serve("gpt_oss", moe_backend=backend)
    experts = served.model.model.layers[0].mlp.experts
    monkeypatch.setattr(experts.router, "select_experts", route)
    assert "2 of 2 layers of experts" in report()
    with set_forward_context(None, vllm_config):
        whole_steps.assert_experts_match(lambda x, logits: experts(x, logits)[:, : x.shape[1]], checkpoint)


@pytest.fixture
def load_sparse(vllm_config, serve, monkeypatch, tmp_path):
    """Gives the first attention of a DeepSeek-V3.2."""
    if VERSION != (0, 26):
        pytest.skip("sparse attention stays with this vLLM")
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.v1.attention.backends.mla import indexer
    from vllm.v1.worker import workspace

    monkeypatch.setattr(current_platform, "device_type", "cpu")
    monkeypatch.setattr(sparse_attn_indexer, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(indexer, "has_deep_gemm", lambda: False)
    monkeypatch.setattr(type(current_platform), "num_compute_units", lambda *_: 132)
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    monkeypatch.setattr(torch_utils, "PIN_MEMORY", False)

    def load(backend, cache_dtype="auto", **changes):
        choose_backend(monkeypatch, backend)
        folder = sparse_step.write_model(tmp_path, **changes)
        vllm_config.model_config = configs.ModelConfig(
            str(folder), skip_tokenizer_init=True, max_model_len=256
        )
        vllm_config.cache_config.cache_dtype, vllm_config.cache_config.block_size = (
            cache_dtype,
            sparse_step.PAGE,
        )
        vllm_config.load_config.load_format = "dummy"
        vllm_config.compilation_config.mode = configs.CompilationMode.NONE
        return model_loader.get_model(vllm_config=vllm_config).model.layers[0].self_attn

    return load


def slots_of(requests, table, positions, BLOCK_SIZE, **_):  # vLLM's kernel needs a GPU
    pages = table[requests].gather(1, positions.clamp(min=0).long() // BLOCK_SIZE)
    return (pages * BLOCK_SIZE + positions % BLOCK_SIZE).where(positions >= 0, -1), (positions >= 0).sum(
        dim=1
    )


@pytest.mark.parametrize(
    ("backend", "cache_dtype", "drafts"),
    [
        ("FLASH_ATTN_MLA_SPARSE", "auto", 0),
        ("FLASHMLA_SPARSE", "auto", 1),
        ("FLASHMLA_SPARSE", "fp8_ds_mla", 0),
    ],
)
def test_sparse_decodes_attend_to_the_best_keys(
    vllm_config, load_sparse, monkeypatch, report, backend, cache_dtype, drafts
):
    from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonMetadataBuilder

    def write_keys(k, cache, slots, *_):
        decodeops.append_latent(cache.flatten(1), k, None, slots, power_of_two=True)

    monkeypatch.setattr("vllm._custom_ops.indexer_k_quant_and_cache", write_keys)
    monkeypatch.setattr(
        "vllm.v1.attention.backends.mla.sparse_utils.triton_convert_req_index_to_global_index", slots_of
    )
    speculate(vllm_config, drafts)
    block, step = load_sparse(backend, cache_dtype), sparse_step.SparseStep(1 + drafts)
    assert report()[:2] == ["2 of 2 attention layers", "2 of 2 indexers"]
    layer, keys, is_packed = block.mla_attn.mla_attn, block.indexer.k_cache, cache_dtype != "auto"
    shape = sparse_step.PAGES, sparse_step.PAGE
    keys.kv_cache = torch.zeros(*shape, 132, dtype=torch.uint8)
    latents = (
        torch.zeros(*shape, 656, dtype=torch.uint8) if is_packed else torch.zeros(*shape, 576, dtype=BF16)
    )
    step.fill(keys.kv_cache, latents)
    new_keys = step.keys[step.new_slots]
    write_keys(-new_keys, keys.kv_cache, step.new_slots)  # vLLM must still write the right ones

    common = common_metadata([(1 + drafts, length) for length in sparse_step.LENGTHS])
    common = common.replace(block_table_tensor=step.table, slot_mapping=step.new_slots)
    index_builder, builder = (
        each.get_attn_backend().get_builder_cls()(
            each.get_kv_cache_spec(vllm_config), [layer.layer_name], vllm_config, torch.device("cpu")
        )
        for each in (keys, layer)
    )
    with set_forward_context({keys.prefix: index_builder.build(0, common)}, vllm_config):
        block.indexer.indexer_op.forward_cuda(step.q, step.index_q, new_keys, step.weights)
    plan = SparseMLACommonMetadataBuilder.build(builder, 0, common)  # FlashMLA's own schedule needs a GPU
    out, _ = layer.impl.forward_mqa(step.q.split([512, 64], dim=2), latents, plan, layer)
    step.assert_attends_to_the_best(out, layer.scale, is_packed)


def test_sparse_layers_of_other_sizes_stay(load_sparse, report):
    block = load_sparse("FLASH_ATTN_MLA_SPARSE", kv_lora_rank=256, index_n_heads=128)
    assert report()[:2] == ["0 of 2 attention layers", "0 of 2 indexers"]
    assert "256 + 64" in report()[3] and "128 heads" in report()[4]
    assert "forward_mqa" not in vars(block.mla_attn.mla_attn.impl)


def test_another_back_end_stays(monkeypatch):
    choose_backend(monkeypatch, "TRITON_ATTN")
    backend = selector.get_attn_backend(64, BF16, "auto")
    assert backend is AttentionBackendEnum.TRITON_ATTN.get_class()


def test_mla_keeps_its_name(monkeypatch):
    choose_backend(monkeypatch, "TRITON_MLA")
    ours, stock = (selector.get_attn_backend(size, BF16, "auto", use_mla=True) for size in (576, 192))
    assert issubclass(ours, mla.MlaBackend) and stock is AttentionBackendEnum.TRITON_MLA.get_class()
    assert ours.get_name() == "TRITON_MLA"


def test_the_switch_is_a_key_of_the_compiled_models():
    assert "DECODEOPS" in envs.compile_factors()


@pytest.mark.parametrize(("last_chunk", "waits"), [(1, True), (7, True), (8, False)])
def test_a_request_waits_for_a_block_that_a_small_batch_is_writing(vllm_config, last_chunk, waits):
    layer = Attention(1, 64, 1.0, cache_config=vllm_config.cache_config, prefix="layers.0")
    if VERSION >= (0, 36):
        needs = layer.get_kv_cache_config(vllm_config)
        group = kv_cache_interface.KVCacheGroup({"layer": needs.spec}, needs.manager_config, BLOCK)
    else:
        group = kv_cache_interface.KVCacheGroupSpec(["layer"], layer.get_kv_cache_spec(vllm_config))
    layout = kv_cache_interface.KVCacheConfig(16, [], [group])
    cache = KVCacheManager(layout, max_model_len=128, scheduler_block_size=BLOCK, hash_block_size=BLOCK)
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    writer, reader = (
        Request(str(length), list(range(length)), SamplingParams(), None, block_hasher=hasher)
        for length in (2 * BLOCK, 2 * BLOCK + 1)
    )
    for chunk in (2 * BLOCK - last_chunk, last_chunk):
        cache.new_step_starts()
        assert cache.allocate_slots(writer, chunk) is not None
        writer.num_computed_tokens += chunk
    prefix, cached, *_ = cache.get_computed_blocks(reader)
    assert cached == 2 * BLOCK and (cache.allocate_slots(reader, 1, cached, prefix) is None) == waits
    if waits:
        cache.new_step_starts()
        assert cache.allocate_slots(writer, 1) is not None
        assert cache.allocate_slots(reader, 1, cached, prefix) is not None


def test_check_finds_that_the_plugin_registers():
    assert check._describe_engine("vllm").endswith("the plugin registers")
