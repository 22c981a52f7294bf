"""The plugin's weights inside the real SGLang, on CPU tensors. Only its view of the GPU is faked."""

# ruff: noqa: E402, F811  The engine is imported only if it is there, and so are its fixtures

import argparse
import inspect
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from support import engines
from support.tensors import BF16, E4M3

engines.require_plugin("sglang")

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader.weight_utils import get_quant_config
from sglang.srt.server_args import ServerArgs

from decodeops.integrations.sglang import experts, register
from support.sglang_setup import configure, hopper, plugins  # noqa: F401

KINDS = [kind for kind in engines.CONFIGS if kind != "compressed-nvfp4"]  # SGLang has no scheme for it
PACKED_EXPERTS = ["gptq", "awq", "compressed", "modelopt"]  # It cannot load compressed-tensors' zero points


def test_the_flags_parse_and_are_added_once():
    register()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = ["--decode-attention-backend", "--quantization"]
    arguments = parser.parse_args(["--model-path", "m", *(f"{flag}=decodeops" for flag in flags)])
    assert arguments.decode_attention_backend == arguments.quantization == "decodeops"
    assert [parser._option_string_actions[flag].choices.count("decodeops") for flag in flags] == [1, 1]


def quant_config(folder, quantization, flag="decodeops"):
    config = ModelConfig(engines.write_config(folder, quantization), quantization=flag)
    parts = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    return get_quant_config(config, LoadConfig(), parts)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_flag_takes_over_a_config(tmp_path, kind):
    stock, ours = (quant_config(tmp_path, engines.CONFIGS[kind], flag) for flag in (None, "decodeops"))
    assert type(stock) is type(ours) and ours.get_name() not in ("gptq", "awq")  # Marlin's, that is
    assert "get_quant_method" in vars(ours) and "get_quant_method" not in vars(stock)
    assert list(inspect.signature(ours.get_quant_method).parameters) == ["layer", "prefix"]


def test_modelopts_own_file_is_found(tmp_path):
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": [], "kv_cache_quant_algo": None}
    file = {"producer": {"name": "modelopt"}, "quantization": settings}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(file))
    config = quant_config(tmp_path, None)
    assert config.get_name() == "modelopt_fp4" and "get_quant_method" in vars(config)


def test_other_checkpoints_stay_sglangs(tmp_path, fallbacks):
    assert quant_config(tmp_path, {"quant_method": "w8a8_int8"}).get_name() == "w8a8_int8"
    (line,) = fallbacks()
    assert "w8a8_int8 checkpoints" in line


@pytest.fixture
def make_layer(tmp_path, monkeypatch, configure):
    monkeypatch.setattr(linear, "get_tp_group", lambda: SimpleNamespace(world_size=1), raising=False)

    def make(kind, name, rank=0, **arguments):
        configure(rank, engines.RANKS, **arguments)
        return engines.make_layer(linear, quant_config(tmp_path, engines.ALL_CONFIGS[kind]), name)

    return make


@pytest.mark.parametrize("rank", range(engines.RANKS))
@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", KINDS)
@engines.on_each_device
def test_shards_run_on_the_gemvs(make_layer, fallbacks, kind, name, rank, device):
    if (kind, name) == ("gptq-reordered", "mlp.down_proj"):
        pytest.skip("SGLang keeps this one")
    layer = make_layer(kind, name, rank, enable_deterministic_inference=rank == 1).to(device)
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, name, rank))
    assert fallbacks() == [] and layer.quant_method.batch_invariant == (rank == 1)


@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed", "modelopt"])
def test_new_4_bit_weights_go_where_the_graphs_read(make_layer, kind, name):
    """An update from tensors only loads them. One from disk then processes them too."""
    layer = make_layer(kind, name, rank=1)
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, name, 1))
    captured = layer.packed_weight.data_ptr(), layer.packed_scales.data_ptr()
    engines.assert_computes(layer, *engines.load_shard(layer, kind, name, 1, seed=1))
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, name, 1, seed=2))
    assert (layer.packed_weight.data_ptr(), layer.packed_scales.data_ptr()) == captured


def test_new_weights_that_lack_a_part_are_refused(make_layer):
    layer = make_layer("gptq", "mlp.gate_up_proj")
    weight, bias = engines.load_shard(layer, "gptq", "mlp.gate_up_proj", 0)
    engines.assert_takes_over(layer, weight, bias)
    layer.qweight.weight_loader(layer.qweight, torch.zeros(engines.INPUTS // 8, 256, dtype=torch.int32), 0)
    with pytest.raises(RuntimeError, match=r"lack parts of \['qweight', 'scales'\]"):
        layer.quant_method.process_weights_after_loading(layer)
    engines.assert_computes(layer, weight, bias)


def test_offloaded_layers_stay_sglangs(make_layer, fallbacks):
    layer = make_layer("gptq", "mlp.down_proj", cpu_offload_gb=1)
    assert "process_weights_after_loading" not in vars(layer.quant_method)
    (line,) = fallbacks()
    assert "offloading" in line


@pytest.mark.parametrize("rank", range(engines.RANKS))
@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", engines.FP8_CONFIGS)
def test_fp8_shards_decode_on_the_gemv(make_layer, fallbacks, kind, name, rank):
    layer = make_layer(kind, name, rank)
    layer.quant_method.cutlass_fp8_supported = True
    engines.assert_shares_fp8(layer, kind, *engines.load_shard(layer, kind, name, rank))
    assert fallbacks() == []


@pytest.fixture
def make_experts(tmp_path, monkeypatch, configure):

    def make(kind, rank=0, flag="decodeops", arguments=None, device="cpu", **options):
        monkeypatch.setattr(standard, "get_device", lambda: device, raising=False)
        configure(rank, engines.RANKS, **arguments or {})
        layer = FusedMoE(
            engines.EXPERTS, engines.INPUTS, engines.EXPERT_SIZE, 0, engines.TOP_K, params_dtype=BF16,
            quant_config=quant_config(tmp_path, engines.ALL_CONFIGS.get(kind), flag),
            prefix="model.layers.0.mlp.experts", **options,
        ).to(device)  # fmt: skip
        if kind is None:
            layer.quant_method.forward = layer.quant_method.forward_cuda
        layer.stock_tokens = []
        if kind not in PACKED_EXPERTS:
            runner = (getattr(layer, "scheme", None) or layer.quant_method).runner
            runner.fused_func = lambda tokens, *_: layer.stock_tokens.append(len(tokens.hidden_states))
        matrices = engines.load_experts(layer, kind, options.get("is_gated", True))
        layer.quant_method.process_weights_after_loading(layer)
        return layer, matrices

    return make


def run_experts(layer, x, weights, ids):
    return layer.run_moe_core(layer.dispatcher.dispatch(x, StandardTopKOutput(weights, ids, None)))


@pytest.mark.parametrize("is_expert_parallel", [False, True])
@pytest.mark.parametrize("kind", [None, "fp8-blocks", "fp8-rows", "fp8-tensor", *PACKED_EXPERTS])
@engines.on_each_device
def test_the_ranks_experts_sum_to_the_layer(make_experts, fallbacks, kind, is_expert_parallel, device):
    if kind == "gptq" and not is_expert_parallel:
        pytest.skip("SGLang gives each shard the scales of all, so they stay its own")
    (x, weights, ids), outputs = engines.routed_tokens(9), []
    for rank in range(engines.RANKS):
        arguments = {"is_expert_parallel": is_expert_parallel}
        layer, matrices = make_experts(
            kind, rank, arguments=arguments, device=device, routed_scaling_factor=2.5
        )
        outputs.append(run_experts(layer, *(each.to(device) for each in (x, weights, ids))).hidden_states)
    _, down = layer.decodeops.operands(layer)
    assert len(down.weight) == engines.EXPERTS // (engines.RANKS if is_expert_parallel else 1)
    engines.assert_ranks_sum_to_the_experts(outputs, matrices, x, 2.5 * weights, ids)
    assert fallbacks() == []


def test_fp8_experts_get_their_static_scales(make_experts, monkeypatch):
    layer, _ = make_experts("fp8-static")
    engines.assert_passes_static_scales(layer, lambda *tokens: run_experts(layer, *tokens), monkeypatch)


@pytest.mark.parametrize(("kind", "is_expert_parallel"), [("gptq", True), ("compressed", False)])
def test_new_4_bit_experts_go_where_the_graphs_read(make_experts, kind, is_expert_parallel):
    tokens, outputs = engines.routed_tokens(9), []
    for rank in range(engines.RANKS):
        layer, _ = make_experts(kind, rank, arguments={"is_expert_parallel": is_expert_parallel})
        captured = layer.packed_w13_weight.data_ptr()
        matrices = engines.load_experts(layer, kind, seed=1)
        outputs.append(run_experts(layer, *tokens).hidden_states)
        assert layer.packed_w13_weight.data_ptr() == captured
    engines.assert_ranks_sum_to_the_experts(outputs, matrices, *tokens)


@pytest.mark.parametrize(
    ("name", "is_gated", "activation"), [("gelu", True, F.gelu), ("relu2", False, lambda x: F.relu(x) ** 2)]
)
def test_experts_with_other_activations(make_experts, fallbacks, name, is_gated, activation):
    tokens, outputs = engines.routed_tokens(9), []
    for rank in range(engines.RANKS):
        layer, matrices = make_experts(None, rank, activation=name, is_gated=is_gated)
        outputs.append(run_experts(layer, *tokens).hidden_states)
    engines.assert_ranks_sum_to_the_experts(outputs, matrices, *tokens, activation)
    assert fallbacks() == []


def test_experts_with_biases(make_experts, fallbacks):
    layer, _ = make_experts(None, with_bias=True)
    biases = layer.w13_weight_bias, layer.w2_weight_bias
    engines.assert_adds_biases(layer, lambda *tokens: run_experts(layer, *tokens).hidden_states, biases)
    assert fallbacks() == []


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_large_batch_has_sglangs_experts_unless_it_is_deterministic(
    make_experts, monkeypatch, deterministic
):
    layer, _ = make_experts("fp8-blocks", arguments={"enable_deterministic_inference": deterministic})
    calls = []
    monkeypatch.setattr(
        experts,
        "expert_layer",
        lambda *_, **options: calls.append((options["batch_invariant"], options["quantize_x"])),
    )
    for tokens in (256, 257):
        run_experts(layer, *engines.routed_tokens(tokens))
    assert (calls, layer.stock_tokens) == (
        ([(True, "group")] * 2, []) if deterministic else ([(False, "group")], [257])
    )


def test_tokens_that_the_model_has_quantised_have_sglangs_experts(make_experts, fallbacks):
    (layer, _), (x, weights, ids) = make_experts("fp8-blocks"), engines.routed_tokens(4)
    tokens = layer.dispatcher.dispatch(torch.empty_like(x), StandardTopKOutput(weights, ids, None))
    layer.run_moe_core(tokens._replace(hidden_states_pre_quant=(x.to(E4M3), torch.ones(4, 1))))
    assert layer.stock_tokens == [4]
    (line,) = fallbacks()
    assert "quantises their inputs" in line


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("fp8-blocks", {"flag": None}, None),
        (None, {"activation": "situ"}, "situ"),
        (None, {"swiglu_limit": 10.0}, "swiglu_limit"),
        (None, {"apply_router_weight_on_input": True}, "apply_router_weight_on_input"),
        (None, {"arguments": {"enable_lora": True}}, "LoRA"),
    ],
)
def test_other_experts_stay_sglangs(make_experts, fallbacks, kind, options, reason):
    layer, _ = make_experts(kind, **options)
    for _ in range(2):
        run_experts(layer, *engines.routed_tokens(3))
    assert layer.stock_tokens == [3, 3]
    assert [reason in line for line in fallbacks()] == ([True] if reason else [])
