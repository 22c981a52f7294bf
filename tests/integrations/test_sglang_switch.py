"""`DECODEOPS=1` in the real SGLang, on CPU tensors: its own loader, models, cache and `fa3` back end."""

# ruff: noqa: E402, F811  The engine is imported only if it is there, and so are its fixtures

import logging
import pkgutil
from types import SimpleNamespace

import pytest
import torch

from support import engines, whole_steps
from support.tensors import BF16, E4M3, F16, Random

VERSION = engines.require_plugin("sglang")
if VERSION >= (1, 0):
    pytest.skip("a back end needs a whole scheduler's state there", allow_module_level=True)

from sglang.kernels.ops.attention.fla import fused_recurrent
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader import loader
from sglang.srt.plugins import hook_registry
from sglang.srt.runtime_context import get_context, get_flags

from decodeops import check
from decodeops.integrations.sglang import switch
from support.sglang_setup import configure, flash_attention, hopper, make_runner, plugins  # noqa: F401

REQUESTS, LENGTH = 20, 8


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    """SGLang's hooks cannot be undone, so these are applied as it would, until the test ends."""

    def apply(target, hook, kind):
        path, _, name = target.rpartition(".")
        owner = pkgutil.resolve_name(path)
        monkeypatch.setattr(owner, name, hook_registry._wrap_fn(getattr(owner, name), hook, kind))

    monkeypatch.setenv("DECODEOPS", "1")
    monkeypatch.setattr(hook_registry.HookRegistry, "register", apply)
    switch.switch_on()


class Served:
    """A model as SGLang loads it, with a cache. Its layers only note that they were called."""

    def __init__(self, checkpoint, folder, page_size=1, cache_dtype=BF16, backend="fa3"):
        config, self.stock_tokens = ModelConfig(str(checkpoint.folder)), []
        self.model = loader.DefaultModelLoader(LoadConfig()).load_model(
            model_config=config, device_config=DeviceConfig("cpu")
        )
        self.model.model.forward = self._stock
        sizes = page_size, cache_dtype, config.get_num_kv_heads(1), config.head_dim, config.num_hidden_layers
        pool = MHATokenToKVPool(REQUESTS * LENGTH, *sizes, "cpu", False, enable_alt_stream=False)
        runner = make_runner(folder, get_context().server_args, pool)
        runner.model, runner.model_config = self.model, config
        pages = Random("pages").permutation(REQUESTS * LENGTH // page_size).view(REQUESTS, -1, 1) + 1
        self.slots = (pages * page_size + torch.arange(page_size)).flatten(1).int()
        runner.req_to_token_pool = SimpleNamespace(size=REQUESTS, req_to_token=self.slots)
        built = attention_registry.ATTENTION_BACKENDS[backend](runner)
        self.backend = attention_registry.attn_backend_wrapper(runner, built)

    def _stock(self, tokens, *_, **__):
        self.stock_tokens.append(len(tokens))
        return torch.zeros(len(tokens), self.model.config.hidden_size, dtype=BF16)

    def step(self, tokens, position=0, padding=0, mode=ForwardMode.DECODE):
        """The logits of a token for each request. Padding is as in SGLang's graphs."""
        size, requests = len(tokens) + padding, torch.arange(len(tokens))
        positions = whole_steps.padded(torch.full_like(tokens, position), size)
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=size,
            input_ids=whole_steps.padded(tokens, size),
            req_pool_indices=whole_steps.padded(requests, size),
            seq_lens=positions + 1,
            seq_lens_cpu=positions + 1,
            out_cache_loc=whole_steps.padded(self.slots[requests, position].long(), size),
            seq_lens_sum=int((positions + 1).sum()),
            capture_hidden_mode=CaptureHiddenMode.NULL,
        )
        self.backend.init_forward_metadata(batch)
        with forward_context(ForwardContext(self.backend)):
            return self.model.forward(batch.input_ids, positions, batch).next_token_logits[: len(tokens)]

    def decode(self, tokens, padding=0):
        return torch.stack([self.step(column, at, padding) for at, column in enumerate(tokens.T)], dim=1)


@pytest.fixture
def serve(tmp_path, monkeypatch, configure, flash_attention):
    alone = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    for group in ("_TP", "_PP", "_ATTN_TP", "_ATTN_CP", "_MOE_EP", "_MOE_TP", "_MOE_DP"):
        monkeypatch.setattr(parallel_state, group, alone)
    monkeypatch.setattr(dp_attention, "_ATTN_DP_SIZE", 1)
    monkeypatch.setattr(dp_attention, "_ATTN_DP_RANK", 0)
    monkeypatch.setattr(rotary, "_is_cpu", True)  # Or it would import vLLM's kernel

    def start(family="llama", kind=None, arguments=None, **options):
        configure(**arguments or {})
        checkpoint = whole_steps.write(family, kind, tmp_path)
        return Served(checkpoint, tmp_path, **options), checkpoint

    return start


@pytest.fixture
def report(caplog):
    caplog.set_level(logging.INFO, "sglang.decodeops")
    texts = lambda: [each.getMessage() for each in caplog.records if each.name == "sglang.decodeops"]  # noqa: E731
    return lambda: [line.strip() for (text,) in [texts()] for line in text.splitlines()[1:]]


@pytest.mark.parametrize(("family", "kind"), whole_steps.CASES)
def test_whole_steps_are_the_models(serve, monkeypatch, report, fallbacks, family, kind):
    served, checkpoint = serve(family, kind, page_size=4 if family == "llama" else 1)
    calls = whole_steps.count_calls(monkeypatch, "decoder_layers")
    for requests, padding in [(3, 1), (9, 3)]:
        tokens = whole_steps.texts(requests)
        whole_steps.assert_logits_match(served.decode(tokens, padding), checkpoint, tokens)
    assert len(calls) == (0 if kind == "gptq-reordered" else tokens.shape[1]) and served.stock_tokens == []
    assert fallbacks() == [] and not [line for line in report() if "leaves" in line]


def test_the_report_and_the_names(serve, report):
    served, _ = serve("qwen3_moe", "compressed")
    assert report() == [
        "whole decode steps of up to 256 tokens, in decoder_layers up to 4",
        "2 of 2 attention layers",
        "7 of 7 linear layers",
        "2 of 2 layers of experts",
    ]
    assert served.model.quant_config.get_name() == "compressed_tensors"


@pytest.mark.parametrize("requests", [2, 9])
def test_an_fp8_cache_is_written_under_its_scales(serve, requests):
    (served, checkpoint), tokens = serve(cache_dtype=E4M3), whole_steps.texts(requests)
    for layer, scale in zip(served.model.model.layers, (1 / 16, 1.0), strict=True):
        layer.self_attn.attn.k_scale, layer.self_attn.attn.v_scale = torch.tensor([0.5, scale])
    whole_steps.assert_logits_match(served.decode(tokens), checkpoint, tokens, noise=0.05)
    first, second = (served.backend.token_to_kv_pool.get_value_buffer(i).float().norm() for i in range(2))
    assert first > 8 * second


def test_other_batches_take_the_models_own_layers(serve, fallbacks):
    (served, _), tokens = serve(), whole_steps.texts(17)[:, 0]
    assert served.model.quant_config is None  # Some models behave otherwise if they have one
    served.step(tokens)  # Too many for 16-bit weights
    served.step(tokens[:2], mode=ForwardMode.IDLE)
    assert served.stock_tokens == [17, 2] and fallbacks() == []

    with served.model.model.layers[1].mlp.register_forward_hook(print):
        served.step(tokens[:3])
    served.step(tokens[:4])
    served.model.model.layers_to_capture = [1]
    served.step(tokens[:5])
    assert served.stock_tokens[2:] == [3, 5]
    assert ["hook" in fallbacks()[0], "hidden states" in fallbacks()[1]] == [True, True]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"family": "olmo2"}, "Olmo2ForCausalLM"),
        ({"backend": "triton"}, "TritonAttnBackend"),
        ({"arguments": {"enable_lora": True}}, "LoRA"),
        ({"arguments": {"enable_torch_compile": True}}, "--enable-torch-compile"),
    ],
)
def test_a_model_without_whole_steps_keeps_its_products_and_attention(serve, report, options, reason):
    served, _ = serve(**options)
    attention, linear, steps = report()
    assert (attention, linear) == ("2 of 2 attention layers", "9 of 9 linear layers") and reason in steps
    assert "forward" not in vars(served.model)


def test_gated_delta_steps_are_sglangs(serve, configure, tmp_path, monkeypatch, report):
    device, random = whole_steps.device_for_triton(monkeypatch, fused_recurrent), Random("delta")
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float16")  # Triton's interpreter has no bf16
    configure()
    config = ModelConfig(str(whole_steps.write("qwen3_next", None, tmp_path).folder), dtype="float16")
    runner = make_runner(tmp_path, get_context().server_args)
    runner.model_config, runner.device = config, device
    runner.model = loader.DefaultModelLoader(LoadConfig()).load_model(
        model_config=config, device_config=DeviceConfig(device)
    )
    runner.req_to_token_pool = pool = HybridReqToTokenPool(
        size=4, mamba_size=4, mamba_spec_state_size=0, max_context_len=LENGTH, device=device,
        enable_memory_saver=False, cache_params=config.hf_config.mamba2_cache_params, mamba_layer_ids=[0],
        enable_mamba_extra_buffer=False,
    )  # fmt: skip
    full = SimpleNamespace(token_to_kv_pool=None, req_to_token_pool=pool, needs_cpu_seq_lens=False)
    backend = attention_registry.attn_backend_wrapper(runner, full).linear_attn_backend
    assert "1 of 1 gated delta layers" in report()

    layer, cache = runner.model.model.layers[0].linear_attn.attn, pool.mamba2_layer_cache(0)
    slots, starts = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([3, 1, -1], [0, 1, 2, 2]))
    backend.forward_metadata = ForwardMetadata(query_start_loc=starts, mamba_cache_indices=slots)
    sizes = len(layer.conv_weights), layer.num_v_heads, layer.num_v_heads
    steps = [[random.normal((3, size), F16).to(device) for size in sizes] for _ in range(5)]

    def run(decode):
        states = cache.conv[0].zero_(), cache.temporal.zero_()
        batch = SimpleNamespace(mamba_track_mask=None)
        outs = [decode(layer, batch, *(x.clone() for x in inputs)) for inputs in steps]
        return [*outs, *(each.clone() for each in states)]

    calls = whole_steps.count_calls(monkeypatch, "gated_delta_decode")
    stock = run(type(backend).forward_decode.__get__(backend))
    whole_steps.assert_close_in_norm(run(backend.forward_decode), stock)
    assert len(calls) == len(steps)


def test_gpt_osss_experts_are_the_models(serve, monkeypatch, report):
    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend("triton_kernel"))
    monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", Mxfp4Config)  # SGLang lists it only with a GPU
    served, checkpoint = serve("gpt_oss")
    block = served.model.model.layers[0].mlp
    assert "2 of 2 layers of experts" in report()
    assert block.topk.topk_config.output_format == topk.TopKOutputFormat.STANDARD

    def run(x, logits):
        tokens = block.experts.dispatcher.dispatch(x, block.topk.forward_native(x, logits))
        return block.experts.run_moe_core(tokens).hidden_states

    whole_steps.assert_experts_match(run, checkpoint)


def test_check_finds_that_the_plugin_registers():
    assert check._describe_engine("sglang").endswith("the plugin registers")
