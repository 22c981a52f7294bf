"""`quantize_linears` and `load_linears`, on plain modules and on small transformers models."""

import copy
import math

import pytest
import torch
from torch import nn

from decodeops.linear import Fp4Linear, Int4Linear, PackedLinear, load_linears, quantize_linears
from support import backends
from support.compression import compress, preset
from support.tensors import assert_same_bits
from support.weights import dequantize

each_type = pytest.mark.parametrize("layer_type", [Int4Linear, Fp4Linear])
TOKENS = torch.tensor([[5, 17, 3, 99, 42, 8]])


@pytest.fixture(autouse=True)
def seeded_inference():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def llama(**settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}


@backends.on_public_ops
@each_type
def test_a_transformers_model_computes_with_its_rounded_weights(backend, layer_type):
    model, tokens = (
        llama(tie_word_embeddings=True, attention_bias=True).to(backend.device),
        TOKENS.to(backend.device),
    )
    twin = copy.deepcopy(model)
    assert quantize_linears(model, layer_type) == {"lm_head": "tied to model.embed_tokens.weight"}
    assert len(packed_layers(model)) == 2 * 7
    assert not any(module.training for module in model.modules())

    for name, layer in packed_layers(model).items():
        twin.get_submodule(name).weight.copy_(dequantize(layer.packed))
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits)
    generated = [each.generate(tokens, max_new_tokens=4, do_sample=False) for each in (model, twin)]
    assert torch.equal(*generated)


def test_a_model_that_looks_at_its_layers_weights_still_runs():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=100, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
    model = transformers.T5EncoderModel(config).eval()
    before = model(TOKENS).last_hidden_state
    assert quantize_linears(model, group_size=32) == {}
    assert 0 < (model(TOKENS).last_hidden_state - before).norm() < 0.2 * before.norm()


@each_type
def test_a_quantised_model_loads_into_an_empty_one(layer_type):
    def build():
        model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 8, bias=False))
        quantize_linears(model, layer_type, batch_invariant=True)
        return model

    model, x = build(), torch.randn(3, 64)
    with torch.device("meta"):
        empty = build()
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_same_bits(empty(x), model(x))
    assert empty[0].batch_invariant


def test_an_output_head_can_be_untied():
    model = llama(tie_word_embeddings=True)
    embedding = model.model.embed_tokens.weight.clone()
    assert quantize_linears(model, untie=True) == {}
    assert isinstance(model.lm_head, Int4Linear)
    assert torch.equal(model.model.embed_tokens.weight, embedding)


@each_type
def test_what_was_shared_stays_shared(layer_type):
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    second.weight = first.weight
    model = nn.Sequential(first, second, first)
    assert quantize_linears(copy.deepcopy(model), layer_type, skip="1") == {
        "0": "tied to 1.weight",
        "1": "skipped",
        "2": "tied to 1.weight",
    }
    assert quantize_linears(model, layer_type) == {}
    assert model[0] is model[2]
    assert model[0].codes.data_ptr() == model[1].codes.data_ptr()
    assert torch.equal(model[1].bias, second.bias)


def test_layers_that_cannot_be_replaced_are_left_with_a_reason():
    model = nn.ModuleDict(
        {
            "fits": nn.Linear(64, 7),
            "narrow": nn.Linear(40, 8),
            "precise": nn.Linear(64, 8, dtype=torch.float64),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 8)),
            "hooked": nn.Linear(64, 8),
            "encoder": nn.TransformerEncoderLayer(64, 4, 64, batch_first=True),
            "router": nn.ModuleDict({"gate": nn.Linear(64, 8)}),
        }
    )
    model.hooked.register_forward_hook(lambda module, args, out: 2 * out)
    assert quantize_linears(model, skip=["*.gate"]) == {
        "narrow": "its 40 inputs are no multiple of 32",
        "precise": "its weight is torch.float64",
        "normed": "it is a ParametrizedLinear",
        "hooked": "it has hooks",
        "encoder.self_attn.out_proj": "MultiheadAttention reads its weight directly",
        "encoder.linear1": "TransformerEncoderLayer reads its weight directly",
        "encoder.linear2": "TransformerEncoderLayer reads its weight directly",
        "router.gate": "skipped",
    }
    assert list(packed_layers(model)) == ["fits"]


@pytest.mark.parametrize("pattern", ["gate", "router", "*.gaet"])
def test_a_skip_pattern_that_matches_no_layer_is_refused(pattern):
    model = nn.ModuleDict({"head": nn.Linear(64, 8), "router": nn.ModuleDict({"gate": nn.Linear(64, 8)})})
    with pytest.raises(ValueError, match="skip must hold") as error:
        quantize_linears(model, skip=["head", pattern])
    assert repr(pattern) in str(error.value)
    assert not packed_layers(model)


def test_a_layer_type_is_a_class():
    with pytest.raises(ValueError, match="class Int4Linear, Fp4Linear or Fp8Linear, got 'int4'"):
        quantize_linears(nn.Sequential(nn.Linear(64, 8)), "int4")


def test_a_failed_call_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight[0, 0] = math.nan
    with pytest.raises(ValueError, match="finite"):
        quantize_linears(model)
    with pytest.raises(ValueError, match="from_linear"):
        quantize_linears(model[0])
    assert not packed_layers(model)


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "NVFP4A16"])
def test_a_saved_compressed_tensors_model_loads(tmp_path, scheme):
    safetensors = pytest.importorskip("safetensors.torch")
    settings = preset(scheme)
    if scheme == "W4A16_ASYM":
        settings = {"weights": settings["weights"].model_copy(update={"group_size": 32})}
    source = llama(attention_bias=True)
    config, tensors = compress(source, tmp_path, ignore=["lm_head"], **settings)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")

    model = llama(attention_bias=True)
    rest = load_linears(model, config, safetensors.load_file(tmp_path / "model.safetensors"))
    missing, unexpected = model.load_state_dict(rest, strict=False)
    assert {key.rpartition(".")[0] for key in missing} == set(packed_layers(model))
    assert (len(packed_layers(model)), unexpected) == (2 * 7, [])

    # compressed-tensors restores NVFP4 in bf16.
    expected, tolerance = (
        source.float()(TOKENS).logits,
        1e-5 if scheme == "W4A16_ASYM" else torch.finfo(torch.bfloat16).eps,
    )
    assert (model(TOKENS).logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("up", nn.Linear(64, 9), r"up must be of shape \[9, 64\] in the checkpoint, got \[8, 64\]"),
        ("model.up", nn.Linear(64, 8), r"model\.up must be an nn\.Linear .* got no module of that name"),
        ("up", nn.Embedding(8, 64), r"up must be an nn\.Linear .* got Embedding"),
        ("up", nn.Linear(64, 8), r"up\.bias must be among the tensors"),
    ],
    ids=["shape", "name", "type", "bias"],
)
def test_a_checkpoint_that_does_not_fit_is_refused(name, module, message):
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    packed = Fp4Linear(64, 8).packed
    own = {"weight": packed.weight, "weight_scale": packed.weight_scales, "weight_scale_2": torch.ones(())}
    tensors = {f"{layer}.{key}": tensor for layer in ("fits", name) for key, tensor in own.items()}
    model = nn.ModuleDict({"fits": nn.Linear(64, 8, bias=False), "up": module})
    with pytest.raises(ValueError, match=message):
        load_linears(model, config, tensors)
    assert not packed_layers(model)
