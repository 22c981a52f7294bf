"""`load_linears` gives a transformers model the checkpoint's logits, or names what stands in the way."""

import copy

import pytest
import torch
from torch import nn

from decodeops import formats
from decodeops.linear import Int4Linear, load_linears
from support import backends
from support.models import SIZES, random_model, random_tokens, randomised, stored_tensors
from support.tensors import E4M3, Random
from support.weights import AWQ, GPTQ, quantise_stored

TOKENS = random_tokens(1, 12)
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def blank_like(source, device="cpu"):
    with torch.device(device):
        return type(source)(copy.deepcopy(source.config)).eval()


def float_twin(source, tensors):
    """transformers' own reading of float tensors."""
    return type(source).from_pretrained(None, config=source.config, state_dict=tensors, dtype=torch.float32)


def assert_loads(twin, config, tensors, device="cpu"):
    model = blank_like(twin, device)
    rest = load_linears(model, config, tensors)
    assert not model.load_state_dict(rest, strict=False, assign=device == "meta").unexpected_keys
    logits = model(TOKENS.to(model.device)).logits.cpu()
    torch.testing.assert_close(logits, twin(TOKENS).logits, rtol=1e-4, atol=1e-4)
    return model


@pytest.fixture
def qwen2(tmp_path):
    """The float model that a GPTQ checkpoint with a tied head stands for, and the checkpoint's tensors."""
    source = random_model("qwen2")
    tensors, floats = quantise_stored(stored_tensors(source, tmp_path), "_proj")
    return float_twin(source, floats), tensors


@backends.on_public_ops
@pytest.mark.parametrize(
    ("model_type", "settings", "layers", "activation"),
    [
        ("starcoder2", {"intermediate_size": 256, "num_key_value_heads": 2}, "_proj|c_fc", "mlp.act"),
        ("gpt_neox", {"intermediate_size": 256}, "dense|query_key_value", "mlp.act"),
        ("bloom", {}, "dense|query_key_value", "mlp.gelu_impl"),
    ],
    ids=["starcoder2", "gpt_neox", "bloom"],
)
def test_awq_divides_an_activation_by_its_scales(backend, tmp_path, model_type, settings, layers, activation):
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    source = randomised(model_type, **sizes, **settings)
    tensors, floats = quantise_stored(stored_tensors(source, tmp_path), layers, "awq")
    twin = float_twin(source, floats)
    for name, module in twin.named_modules():
        if name.endswith(activation):
            down = [
                each
                for each in twin.get_submodule(name.rpartition(".")[0]).children()
                if type(each) is nn.Linear
            ][1]
            scales = tensors[f"{name}.scales"] = Random(name).uniform(
                (down.in_features,), 0.3, 3, torch.float16
            )
            module.register_forward_hook(lambda module, args, out, scales=scales: out / scales)
    assert_loads(twin, AWQ, tensors, backend.device)


def mixture(model_type):
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 3}
    if model_type == "mixtral":  # Its files have other names for the experts and the router
        return randomised(model_type, **sizes, num_local_experts=12)
    return randomised(model_type, **sizes, num_experts=12, moe_intermediate_size=128)  # 10 sorts before 2


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_float_experts_are_stacked_as_the_model_holds_them(tmp_path, model_type, device):
    source = mixture(model_type)
    tensors, floats = quantise_stored(stored_tensors(source, tmp_path), "self_attn")
    assert any(".experts.11." in name for name in tensors)
    assert_loads(float_twin(source, floats), GPTQ, tensors, device)


@backends.on_public_ops
def test_quantised_experts_replace_the_models_stacks(backend, tmp_path):
    source = mixture("qwen3_moe")
    tensors, floats = quantise_stored(stored_tensors(source, tmp_path), "_proj")
    model = assert_loads(float_twin(source, floats), GPTQ, tensors, backend.device)
    assert not [*model.model.layers[0].mlp.experts.parameters()]


@pytest.mark.parametrize(
    ("lost", "message"), [("experts.11.", "must be of shape"), ("11.up", "put together")]
)
def test_a_missing_expert_is_refused(tmp_path, lost, message):
    source = mixture("qwen3_moe")
    tensors, _ = quantise_stored(stored_tensors(source, tmp_path), "self_attn")
    with pytest.raises(ValueError, match=rf"experts\.\w+_proj .*{message}"):
        load_linears(source, GPTQ, {name: each for name, each in tensors.items() if lost not in name})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_matrix_is_stored_once_under_either_name(qwen2, name, device):
    twin, tensors = qwen2
    tensors[name] = tensors.pop("model.embed_tokens.weight")
    model = assert_loads(twin, GPTQ, tensors, device)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_stored_head_that_differs_from_the_embedding_is_untied(qwen2):
    twin, tensors = qwen2
    twin.lm_head.weight = nn.Parameter(-twin.lm_head.weight)
    assert_loads(twin, GPTQ, tensors | {"lm_head.weight": twin.lm_head.weight.detach()})


def test_a_checkpoint_of_the_base_model_lacks_its_prefix(qwen2):
    twin, tensors = qwen2
    assert_loads(twin, GPTQ, {name.removeprefix("model."): tensor for name, tensor in tensors.items()})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("glm4_moe", {"n_routed_experts": 4, "moe_intermediate_size": 32}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 32}),
    ],
    ids=["routers", "norms"],
)
def test_what_from_pretrained_keeps_in_fp32_is_kept_so(tmp_path, model_type, settings, device):
    source = randomised(model_type, **SIZES, **settings, num_experts_per_tok=2).half()
    tensors, _ = quantise_stored(stored_tensors(source, tmp_path), "self_attn")
    twin = type(source).from_pretrained(tmp_path)
    with torch.device(device):
        model = type(source)._from_config(twin.config)
    rest = load_linears(model, GPTQ, tensors)
    model.load_state_dict(rest, strict=False, assign=device == "meta")
    ours, theirs = ({name: each.state_dict()[name] for name in rest} for each in (model, twin))
    assert {tensor.dtype for tensor in theirs.values()} == {torch.float16, torch.float32}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_spare_tensors_are_left_out(qwen2):
    twin, tensors = qwen2
    spare = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.0.self_attn.k_scale": torch.tensor(0.02),
        "model.layers.0.self_attn.v_proj.v_scale": torch.tensor(0.02),
        f"{UP}.input_scale": torch.tensor(0.5),
        "lm_head.bias": torch.zeros(96),
    }
    assert_loads(twin, GPTQ, tensors | spare)


FAULTS = {
    "no place for base_model.model.lora_A.weight": {"base_model.model.lora_A.weight": torch.ones(4, 128)},
    f"no place for {UP}.lora_B.weight": {f"{UP}.lora_B.weight": torch.ones(192, 4)},
    "no place for model.layers.2.input_layernorm": {"model.layers.2.input_layernorm.weight": torch.ones(128)},
    "no place for lm_head.bias": {"lm_head.bias": torch.ones(96)},
    "no place for model.norm.scales": {"model.norm.scales": torch.ones(128)},
    "no place for model.layers.0.mlp.act_fn.scales": {"model.layers.0.mlp.act_fn.scales": torch.ones(7)},
    f"{UP}.pre_quant_scale is not supported": {f"{UP}.pre_quant_scale": torch.ones(128)},
    "lacks model.norm.weight": {"model.norm.weight": None},
    "lacks model.embed_tokens.weight, lm_head.weight": {"model.embed_tokens.weight": None},
    f"lacks {UP}.weight": dict.fromkeys(f"{UP}.{kind}" for kind in ("qweight", "qzeros", "scales", "g_idx")),
    "model.norm.weight must be of shape": {"model.norm.weight": torch.ones(1)},
    "model.norm.weight must be stored once": {"norm.weight": torch.ones(128)},
    "got torch.float8_e4m3fn with no scales": {"model.embed_tokens.weight": torch.ones(96, 128).to(E4M3)},
}


def test_what_would_be_dropped_or_left_unloaded_is_named_and_changes_nothing(qwen2):
    model, tensors = qwen2
    for message, changes in FAULTS.items():
        changed = {name: each for name, each in (tensors | changes).items() if each is not None}
        with pytest.raises(ValueError, match=message):
            load_linears(model, GPTQ, changed)
    assert not any(isinstance(module, Int4Linear) for module in model.modules())


def test_a_setting_counts_even_if_no_layer_is_packed():
    model = nn.Sequential(nn.Linear(64, 8))
    with pytest.raises(formats.UnsupportedScheme, match="rotation='hadamard'"):
        load_linears(model, GPTQ | {"rotation": "hadamard"}, model.state_dict())
