"""`from_pretrained` puts quantised checkpoints on our layers, and quantises float ones."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import decodeops
from decodeops import formats, models
from decodeops.linear import Fp4Linear, Fp8Linear, Int4Linear, PackedLinear, load_linears, quantize_linears
from decodeops.linear.routed import ListedExperts, StackedExperts
from support import backends
from support.engines import CONFIGS, FP8_CONFIGS, MXFP4, X_SCHEMES, store
from support.models import edit_config, random_tokens, randomised, stored_tensors
from support.pretrained import assert_near, load, load_stock, small_model, write_quantised

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
DecodeopsConfig = pytest.importorskip("decodeops.integrations.transformers").DecodeopsConfig

KINDS = CONFIGS | FP8_CONFIGS | {"mxfp4": MXFP4}
UP = "model.layers.1.mlp.up_proj"


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = safetensors.load(path.read_bytes()) | changes
    safetensors.save_file({key: each for key, each in tensors.items() if each is not None}, path)


def with_exact_activations(model):
    for module in model.modules():
        if hasattr(module, "quantize_x"):
            module.quantize_x = None
    return model


@backends.on_public_ops
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_loads_onto_our_layers(backend, tmp_path, kind):
    exact = write_quantised("qwen2", kind, KINDS[kind], tmp_path)
    model = load(tmp_path, backend.device)
    assert [name for name, each in model.named_modules() if isinstance(each, nn.Linear)] == ["lm_head"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_near(with_exact_activations(model), exact, 0.005)


@backends.on_public_ops
@pytest.mark.parametrize(
    ("family", "kind", "dtype", "experts"),
    [
        ("qwen3_moe", "gptq", torch.float16, StackedExperts),
        ("qwen3_moe", "fp8-blocks", torch.float16, StackedExperts),
        ("qwen3_moe", "modelopt", torch.float16, StackedExperts),
        ("qwen3_moe", "mxfp4", torch.float16, StackedExperts),
        ("mixtral", "awq", torch.float16, StackedExperts),
        ("mixtral", "gptq-reordered", torch.float16, ListedExperts),
        ("qwen3_moe", "compressed", torch.float32, ListedExperts),
    ],
)
def test_experts_stay_quantised(backend, tmp_path, family, kind, dtype, experts):
    exact = write_quantised(family, kind, KINDS[kind], tmp_path)
    model = load(tmp_path, backend.device, dtype=dtype)
    assert type(model.model.layers[0].mlp.experts) is experts
    assert_near(with_exact_activations(model), exact, 0.005)


@backends.on_public_ops
@pytest.mark.parametrize("kind", FP8_CONFIGS)
def test_fp8_layers_and_experts_pass_the_checkpoints_scheme_for_x(backend, tmp_path, monkeypatch, kind):
    exact = write_quantised("qwen3_moe", kind, KINDS[kind], tmp_path)
    model, passed = load(tmp_path, backend.device), set()

    def note(op, *args, quantize_x, x_scales=None, **options):
        passed.add((op.__name__, quantize_x, x_scales and x_scales.item()))
        return op(*args, quantize_x=quantize_x, x_scales=x_scales, **options)

    monkeypatch.setattr("decodeops.linear.modules.scaled_gemv", partial(note, decodeops.scaled_gemv))
    monkeypatch.setattr("decodeops.linear.experts.moe_gemv", partial(note, decodeops.moe_gemv))
    assert_near(model, exact, 0.15)  # As for any model with FP8 activations
    scale = 1 / 16 if kind == "fp8-static" else None
    assert passed == {(op, X_SCHEMES[kind], scale) for op in ("scaled_gemv", "moe_gemv")}


@pytest.mark.parametrize("kind", FP8_CONFIGS)
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_the_scheme_for_x_is_saved(tmp_path, family, kind):
    exact = write_quantised(family, kind, KINDS[kind], tmp_path)
    load(tmp_path).save_pretrained(tmp_path / "again")
    model = load(tmp_path / "again")
    assert {each.quantize_x for each in model.modules() if hasattr(each, "quantize_x")} == {X_SCHEMES[kind]}
    scales = {
        each.item() for name, each in model.named_buffers() if name.endswith(("input_scale", "x_scale"))
    }
    assert scales == ({1 / 16} if kind == "fp8-static" else set())
    if (family, kind) != ("qwen2", "fp8-blocks"):  # compressed-tensors raises on its partial blocks
        assert_near(load_stock(tmp_path / "again"), exact, 0.15)


def test_an_fp8_router_is_dequantised_with_an_exact_x(tmp_path, monkeypatch):
    write_quantised("qwen3_moe", "fp8-static", KINDS["fp8-static"], tmp_path, r"_proj|mlp\.gate")
    schemes = []

    def note(*args, **options):
        schemes.append(options["quantize_x"])
        return decodeops.scaled_gemv(*args, **options)

    monkeypatch.setattr("decodeops.linear.modules.scaled_gemv", note)
    load(tmp_path)
    assert schemes == [None]


def test_a_static_scale_stays_with_its_layer(tmp_path):
    write_quantised("qwen2", "fp8-static", KINDS["fp8-static"], tmp_path)
    loaded = load(tmp_path).bfloat16().get_submodule(UP)
    blank = Fp8Linear(loaded.in_features, loaded.out_features, bias=False, quantize_x="tensor")
    blank.load_state_dict(loaded.state_dict())
    assert blank.input_scale.dtype == torch.float32 and blank.input_scale.tolist() == [1 / 16]


@backends.on_public_ops
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_gpt_oss_keeps_its_stacks_in_mxfp4(backend, tmp_path, dtype, share):
    exact, changes = small_model("gpt_oss"), {}
    for key, stack in stored_tensors(exact, tmp_path).items():
        if key.endswith(("gate_up_proj", "down_proj")):
            own, values = store("mxfp4", stack.mT)
            exact.get_parameter(key).copy_(values.mT)
            blocks, scales = own["weight_packed"].unflatten(2, (-1, 16)), own["weight_scale"]
            changes |= {key: None, f"{key}_blocks": blocks.contiguous(), f"{key}_scales": scales.contiguous()}
    edit_tensors(tmp_path, changes)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    model = load(tmp_path, backend.device, dtype=dtype)
    assert type(model.model.layers[0].mlp.experts) is (ListedExperts if share < 0.01 else StackedExperts)
    assert_near(model, exact, share)
    edit_tensors(tmp_path, {"model.layers.0.mlp.experts.down_proj_bias": None})
    with pytest.raises(ValueError, match="down_proj_bias"):
        load(tmp_path)


@backends.on_public_ops
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_mxfp4_is_saved_for_every_reader(backend, tmp_path, family):
    exact, tokens = write_quantised(family, "mxfp4", MXFP4, tmp_path / "source"), random_tokens(1, 4)
    load(tmp_path / "source").save_pretrained(tmp_path / "saved")
    assert_near(load(tmp_path / "saved", backend.device), exact, 0.005)
    logits = models.load(tmp_path / "saved", 1, 16, device=backend.device)(tokens).cpu()
    assert (logits - exact(tokens).logits).norm() < 0.01 * logits.norm()
    if family == "qwen2":
        assert_near(load_stock(tmp_path / "saved"), exact, 0.04)
        saved = safetensors.load_file(tmp_path / "saved" / "model.safetensors")
        for tensors in (saved, load(tmp_path / "saved").state_dict()):  # Neither needs a config
            model = small_model(family)
            model.load_state_dict(load_linears(model, None, tensors), strict=False)
            assert_near(with_exact_activations(model), exact, 0.005)


@pytest.mark.parametrize(("family", "layers"), [("mixtral", "self_attn"), ("qwen3_moe", r"gate\.|_proj")])
def test_the_experts_may_be_floats_and_the_router_quantised(tmp_path, family, layers):
    exact = write_quantised(family, "gptq", KINDS["gptq"], tmp_path, layers)
    assert_near(load(tmp_path, dtype=torch.float32), exact, 1e-4)


@pytest.mark.parametrize("method", ["auto-round", "gptq_marlin"])
def test_other_spellings(tmp_path, method):
    exact = write_quantised("qwen2", "gptq", KINDS["gptq"] | {"quant_method": method}, tmp_path)
    assert_near(load(tmp_path), exact, 0.005)


def test_a_config_in_a_file_of_its_own(tmp_path):
    exact = write_quantised("qwen2", "modelopt", None, tmp_path)
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    model = load(tmp_path, quantization_config=DecodeopsConfig(batch_invariant=True))
    assert model.get_submodule(UP).batch_invariant
    assert_near(with_exact_activations(model), exact, 0.005)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({f"{UP}.scales": None}, f"{UP}.scales must be among"),
        (dict.fromkeys(f"{UP}.{key}" for key in ("qweight", "qzeros", "scales", "g_idx")), f"lacks {UP}"),
        ({f"{UP}.pre_quant_scale": torch.ones(128)}, "pre_quant_scale is not supported"),
        ({"model.norm.weight": torch.ones(1)}, "model.norm.weight must be of shape"),
        ({"model.layers.0.self_attn.q_norm.weight": torch.ones(16)}, "no place for .*q_norm"),
        ({"model.layers.9.input_layernorm.weight": torch.ones(128)}, "no place for model.layers.9"),
    ],
)
def test_no_layer_is_left_random_or_misread(tmp_path, changes, message):
    write_quantised("qwen2", "gptq", KINDS["gptq"], tmp_path)
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_tensors_that_change_nothing_are_passed_over(tmp_path):
    exact = write_quantised("qwen2", "gptq", KINDS["gptq"], tmp_path)
    spare = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(tmp_path, spare | {"model.layers.0.input_layernorm.bias": torch.zeros(128)})
    assert_near(load(tmp_path), exact, 0.005)


def test_an_adapter_is_not_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.peft.is_peft_available", lambda: False)
    write_quantised("qwen2", "gptq", KINDS["gptq"], tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapters are not supported"):
        transformers.Qwen2ForCausalLM.from_pretrained(tmp_path)


def test_a_scheme_that_we_cannot_run_is_left_to_transformers(tmp_path):
    from transformers.quantizers import AutoHfQuantizer

    small_blocks = KINDS["fp8-blocks"] | {"weight_block_size": [64, 64]}
    merged = AutoHfQuantizer.merge_quantization_configs(small_blocks, None)
    assert type(merged) is transformers.FineGrainedFP8Config
    write_quantised("qwen2", "gptq", KINDS["gptq"] | {"bits": 8}, tmp_path)
    with pytest.raises(formats.UnsupportedScheme, match="bits=8"):
        load(tmp_path, quantization_config=DecodeopsConfig())
    edit_config(tmp_path, quantization_config=KINDS["gptq"])
    with pytest.raises(ValueError, match="quantised already"):
        load(tmp_path, quantization_config=DecodeopsConfig("fp8"))


@backends.on_public_ops
@pytest.mark.parametrize(
    ("weights", "layer_type", "options"),
    [
        ("int4", Int4Linear, {"group_size": 64, "symmetric": False}),
        ("nvfp4", Fp4Linear, {}),
        ("fp8", Fp8Linear, {}),
    ],
)
def test_quantising_at_load_is_quantize_linears(backend, tmp_path, weights, layer_type, options):
    small_model("llama-biases").bfloat16().save_pretrained(tmp_path, max_shard_size="100KB")
    model = load(
        tmp_path, backend.device, quantization_config=DecodeopsConfig(weights, skip=["*.0.mlp.down*"])
    )
    twin = load(tmp_path)
    quantize_linears(twin, layer_type, skip=["*.0.mlp.down*", "lm_head"], **options)
    assert_near(model, twin.to(backend.device), 0)


@pytest.mark.parametrize("weights", ["int4", "nvfp4", "fp8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_are_quantised_at_load_and_saved(tmp_path, family, weights):
    (source := small_model(family).bfloat16()).save_pretrained(tmp_path / "floats")
    model = load(tmp_path / "floats", quantization_config=DecodeopsConfig(weights))
    assert isinstance(model.model.layers[0].mlp.experts, StackedExperts)
    assert_near(model, source, 0.15 if weights == "fp8" else 0.5)
    if weights == "nvfp4":  # The stock quantizer drops the experts' global scales, whoever wrote them
        with pytest.raises(ValueError, match="cannot be saved in NVFP4"):
            model.save_pretrained(tmp_path / "packed")
        assert not (tmp_path / "packed").exists()
        return
    model.save_pretrained(tmp_path / "packed")
    assert_near(load(tmp_path / "packed"), model, 0)
    assert_near(load_stock(tmp_path / "packed"), model, 0.15 if weights == "fp8" else 0.04)


def test_one_zero_point_for_each_row_is_saved(tmp_path):
    small_model("qwen2").bfloat16().save_pretrained(tmp_path / "floats")
    model = load(tmp_path / "floats", quantization_config=DecodeopsConfig(group_size=None, symmetric=False))
    model.save_pretrained(tmp_path / "packed")
    assert_near(load(tmp_path / "packed"), model, 0)
    assert_near(load_stock(tmp_path / "packed"), model, 0.04)


def test_a_layer_whose_weight_the_model_reads_is_left(tmp_path):
    source = randomised("mamba", vocab_size=96, hidden_size=64, num_hidden_layers=1, time_step_rank=32)
    source.save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=DecodeopsConfig("fp8"))
    mixer = model.backbone.layers[0].mixer
    assert type(mixer.dt_proj) is nn.Linear and type(mixer.in_proj) is Fp8Linear
    assert_near(model, source, 0.1)


def test_transposed_experts_with_biases_are_quantised_at_load(tmp_path):
    (source := small_model("gpt_oss").bfloat16()).save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=DecodeopsConfig("fp8", skip=["*attn*"]))
    assert model.model.layers[0].mlp.experts.fusions["activation"] == "swiglu_oai"
    assert_near(model, source, 0.06)


@backends.on_public_ops
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_generate_compiles_a_quantised_model_whole(backend, tmp_path, family):
    write_quantised(family, "gptq", KINDS["gptq"], tmp_path)
    model, graphs = load(tmp_path, backend.device, attn_implementation="decodeops"), []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, inputs, **_: graphs.append(graph.code) or graph, mode=None
    )
    config._compile_all_devices = True
    prompt, options = random_tokens(1, 5).to(backend.device), {"cache_implementation": "static"}
    torch.compiler.reset()
    tokens = model.generate(prompt, max_new_tokens=4, compile_config=config, **options)
    assert tokens.equal(model.generate(prompt, max_new_tokens=4, disable_compile=True, **options))
    (code,) = graphs
    assert code.count("decodeops.gemv_int4") == sum(
        isinstance(each, PackedLinear) for each in model.modules()
    )


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["gptq", "modelopt", "fp8-blocks", None])
def test_a_device_map_loads_straight_onto_the_gpu(tmp_path, kind):
    pytest.importorskip("accelerate")
    if kind:
        exact, options = write_quantised("qwen3_moe", kind, KINDS[kind], tmp_path), {}
    else:
        small_model("qwen3_moe").half().save_pretrained(tmp_path)
        exact = load(tmp_path, **(options := {"quantization_config": DecodeopsConfig("nvfp4")}))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda", **options)
    assert all(tensor.is_cuda for tensor in [*model.parameters(), *model.buffers()])
    assert_near(with_exact_activations(model), exact, 0.005)
