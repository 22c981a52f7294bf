"""The plugin's linear layers and experts, loaded shard by shard as vLLM loads them."""

# ruff: noqa: E402  The engine is imported only if it is there

import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from support import engines
from support.tensors import BF16, Random, assert_same_bits

VERSION = engines.require_plugin("vllm")

from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import get_quant_config

from decodeops.integrations.vllm import experts
from support.vllm_setup import (
    model_config,
    with_kernels_for,
)

PACKED_EXPERTS = [kind for kind in engines.CONFIGS if kind != "gptq-reordered"]
pytestmark = pytest.mark.usefixtures("vllm_config")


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
@engines.on_each_device
def test_shards_run_on_the_gemvs(make_layer, fallbacks, kind, name, rank, device):
    if (kind, name) == ("gptq-reordered", "mlp.down_proj"):
        pytest.skip("vLLM keeps this one")
    layer = make_layer(engines.CONFIGS[kind], name, rank).to(device)
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, name, rank))
    assert fallbacks() == [] and not layer.quant_method.batch_invariant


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


@pytest.mark.parametrize("is_layerwise", [False, True])
@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed", "modelopt"])
def test_new_4_bit_weights_go_where_the_graphs_read(vllm_config, make_layer, kind, name, is_layerwise):
    layer = make_layer(engines.CONFIGS[kind], name, rank=1)
    reload.record_metadata_for_reloading(layer)
    engines.assert_takes_over(layer, *engines.load_shard(layer, kind, name, 1))
    captured = layer.packed_weight.data_ptr(), layer.packed_scales.data_ptr()
    for seed in (1, 2):
        if is_layerwise:
            reload.initialize_layerwise_reload(layer)
        weight, bias = engines.load_shard(layer, kind, name, 1, seed)
        if is_layerwise:
            reload.finalize_layerwise_reload(layer, vllm_config.model_config)
        engines.assert_computes(layer, weight, bias)
        assert (layer.packed_weight.data_ptr(), layer.packed_scales.data_ptr()) == captured


def test_a_model_with_no_4_bit_layer_can_be_reloaded(quant_config):
    model = torch.nn.Sequential(engines.make_layer(linear, quant_config(None), "mlp.down_proj"))
    reload.record_metadata_for_reloading(model)
    reload.initialize_layerwise_reload(model)
    assert model[0].weight.is_meta


@pytest.mark.parametrize("flag", [None, "decodeops"])
def test_a_16_bit_checkpoint_is_checked_for_missing_weights(tmp_path, quant_config, flag):
    engines.make_layer(linear, quant_config(None), "mlp.down_proj")
    model, loader = torch.nn.LayerNorm(4), DefaultModelLoader(configs.LoadConfig())
    model.load_weights, loader.get_all_weights = lambda _: {"weight"}, lambda *_: []
    with pytest.raises(ValueError, match=r"not initialized from checkpoint: \{'bias'\}"):
        loader.load_weights(model, model_config(tmp_path, None, flag))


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
    assert layer.quant_method.batch_invariant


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


@pytest.mark.parametrize("rank", range(engines.RANKS))
@pytest.mark.parametrize("name", engines.PROJECTIONS)
@pytest.mark.parametrize("kind", engines.FP8_CONFIGS)
def test_fp8_shards_decode_on_the_gemv(vllm_config, monkeypatch, make_layer, fallbacks, kind, name, rank):
    with_kernels_for(kind, vllm_config, monkeypatch)
    layer = make_layer(engines.FP8_CONFIGS[kind], name, rank)
    engines.assert_shares_fp8(layer, kind, *engines.load_shard(layer, kind, name, rank))
    assert fallbacks() == []


@pytest.fixture
def make_experts(vllm_config, monkeypatch, quant_config):
    def make(kind, rank=0, flag="decodeops", device="cpu", **options):
        with_kernels_for(kind, vllm_config, monkeypatch)
        vllm_config.compilation_config.static_forward_context.clear()
        config = quant_config(engines.ALL_CONFIGS.get(kind), rank, flag)
        factory = fused_moe.FusedMoEFactory if VERSION >= (0, 36) else fused_moe.FusedMoE
        layer = factory(
            engines.EXPERTS, engines.TOP_K, engines.INPUTS, engines.EXPERT_SIZE, params_dtype=BF16,
            quant_config=config, dp_size=1, pcp_size=1, prefix="model.layers.0.mlp.experts", **options,
        ).routed_experts.to(device)  # fmt: skip
        reload.record_metadata_for_reloading(layer)
        matrices = engines.load_experts(layer, kind, layer.activation.is_gated)
        layer.quant_method.process_weights_after_loading(layer)
        return layer, matrices

    return make


@pytest.mark.parametrize("is_expert_parallel", [False, True])
@pytest.mark.parametrize("kind", [None, "fp8-blocks", "fp8-rows", "fp8-tensor", *PACKED_EXPERTS])
@engines.on_each_device
def test_the_ranks_experts_sum_to_the_layer(
    vllm_config, make_experts, fallbacks, kind, is_expert_parallel, device
):
    vllm_config.parallel_config.enable_expert_parallel = is_expert_parallel
    ranks = (make_experts(kind, rank, device=device) for rank in range(engines.RANKS))
    layers, (matrices, _) = zip(*ranks, strict=True)
    _, down = layers[1].decodeops.operands(layers[1])
    assert len(down.weight) == engines.EXPERTS // (engines.RANKS if is_expert_parallel else 1)
    tokens = engines.routed_tokens(9)
    outputs = [layer.forward_modular(*(x.to(device) for x in tokens)) for layer in layers]
    engines.assert_ranks_sum_to_the_experts(outputs, matrices, *tokens)
    assert fallbacks() == []


def test_fp8_experts_get_their_static_scales(make_experts, monkeypatch):
    layer, _ = make_experts("fp8-static")
    engines.assert_passes_static_scales(layer, layer.forward_modular, monkeypatch)


@pytest.mark.parametrize("kind", ["gptq", "compressed"])
def test_new_4_bit_experts_go_where_the_graphs_read(vllm_config, make_experts, kind):
    tokens, outputs = engines.routed_tokens(9), []
    for rank in range(engines.RANKS):
        layer, _ = make_experts(kind, rank)
        captured = layer.packed_w13_weight.data_ptr()
        reload.initialize_layerwise_reload(layer)
        matrices = engines.load_experts(layer, kind, seed=1)
        reload.finalize_layerwise_reload(layer, vllm_config.model_config)
        outputs.append(layer.forward_modular(*tokens))
        assert layer.packed_w13_weight.data_ptr() == captured
    engines.assert_ranks_sum_to_the_experts(outputs, matrices, *tokens)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("relu2_no_mul", lambda x: F.relu(x) ** 2),
    ],
)
def test_experts_with_other_activations(make_experts, fallbacks, name, activation):
    names = {"ckpt_names": ("up_proj", "down_proj", None)} if name.endswith("_no_mul") else {}
    ranks = (make_experts(None, rank, activation=name, **names) for rank in range(engines.RANKS))
    layers, (matrices, _) = zip(*ranks, strict=True)
    tokens = engines.routed_tokens(9)
    outputs = [layer.forward_modular(*tokens) for layer in layers]
    engines.assert_ranks_sum_to_the_experts(outputs, matrices, *tokens, activation)
    assert fallbacks() == []


def test_experts_with_biases(make_experts, fallbacks):
    layer, _ = make_experts(None, has_bias=True)
    engines.assert_adds_biases(layer, layer.forward_modular, (layer.w13_bias, layer.w2_bias))
    assert fallbacks() == []


@pytest.mark.parametrize("invariant", [False, True])
def test_a_large_batch_has_vllms_experts_unless_it_is_invariant(make_experts, monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    (layer, _), calls = make_experts("fp8-blocks"), []
    layer.quant_method.moe_kernel.impl.apply = lambda **_: calls.append("vLLM")
    monkeypatch.setattr(
        experts,
        "expert_layer",
        lambda *_, **options: calls.append((options["batch_invariant"], options["quantize_x"])),
    )
    for tokens in (256, 257):
        layer.forward_modular(*engines.routed_tokens(tokens))
    assert calls == ([(True, "group")] * 2 if invariant else [(False, "group"), "vLLM"])


def test_experts_that_the_model_hooks_after_loading_stay_vllms(make_experts, fallbacks):
    (layer, _), calls = make_experts(None), []
    kernel = layer.quant_method.moe_kernel
    kernel.impl.apply, kernel.fused_experts.post_gemm2_hook = lambda **_: calls.append("vLLM"), print
    layer.forward_modular(*engines.routed_tokens(3))
    (line,) = fallbacks()
    assert calls == ["vLLM"] and "combines their outputs" in line


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("fp8-blocks", {"flag": None}, None),
        (None, {"activation": "swiglustep"}, "swiglustep"),
        (None, {"swiglu_limit": 10.0}, "clamp"),
        (None, {"apply_router_weight_on_input": True}, "on the input"),
    ],
)
def test_other_experts_stay_vllms(make_experts, fallbacks, kind, options, reason):
    layer, _ = make_experts(kind, **options)
    assert "apply" not in vars(layer.quant_method.moe_kernel)
    assert [reason in line for line in fallbacks()] == ([True] if reason else [])
