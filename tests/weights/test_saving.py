"""A transformers model with our layers, through `save_pretrained` and back."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

from decodeops import models
from decodeops.linear import Fp4Linear, Fp8Linear, Int4Linear, load_linears, quantize_linears
from support import backends
from support.engines import CONFIGS, FP8_CONFIGS
from support.models import SIZES, random_model, random_tokens, randomised, real_checkpoint, stored_tensors
from support.pretrained import assert_near, load, load_stock, write_quantised
from support.weights import GPTQ, quantise_stored

transformers = pytest.importorskip("transformers")
AutoModel, TOKENS = transformers.AutoModelForCausalLM, random_tokens(1, 12)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def blank(folder, device):
    with torch.device(device):
        return AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def assert_same_model(loaded, model):
    assert not any(tensor.is_meta for tensor in [*loaded.parameters(), *loaded.buffers()])
    is_tied = [each.lm_head.weight is each.model.embed_tokens.weight for each in (loaded, model)]
    assert is_tied[0] == is_tied[1]
    tokens = TOKENS.to(model.device)
    assert torch.equal(loaded.to(model.device)(tokens).logits, model(tokens).logits)


CASES = [
    ("llama3", Int4Linear, {"group_size": 64}),  # Saving would narrow groups of 128, which reorders the sums
    ("qwen2", Int4Linear, {"untie": True, "symmetric": False, "group_size": 32}),
    ("qwen3-moe", Fp4Linear, {}),
    ("llama-biases", Fp8Linear, {}),
]
each_case = pytest.mark.parametrize(("family", "kind", "options"), CASES, ids=[case[0] for case in CASES])


def test_groups_that_saving_narrows_keep_their_weights(tmp_path):
    model = random_model("llama3")
    quantize_linears(model, Int4Linear)
    tensors, loaded = stored_tensors(model, tmp_path), blank(tmp_path, "cpu")
    loaded.load_state_dict(load_linears(loaded, loaded.config.quantization_config, tensors), strict=False)
    assert [each.model.layers[0].self_attn.q_proj.group_size for each in (model, loaded)] == [128, 64]
    assert_same_model(loaded, model)


@backends.on_public_ops
@each_case
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_linears_needs_no_options(backend, tmp_path, family, kind, options, device):
    model = random_model(family).to(backend.device)
    quantize_linears(model, kind, **options)
    tensors, loaded = stored_tensors(model, tmp_path, max_shard_size="100KB"), blank(tmp_path, device)
    rest = load_linears(loaded, loaded.config.quantization_config, tensors)
    loaded.load_state_dict(rest, strict=False, assign=device == "meta")
    assert_same_model(loaded, model)


@each_case
@pytest.mark.parametrize("start", ["cpu", "meta", "to_empty"])
def test_a_model_that_was_quantised_alike_takes_the_stored_tensors(tmp_path, family, kind, options, start):
    model = random_model(family)
    quantize_linears(model, kind, **options)
    tensors, loaded = stored_tensors(model, tmp_path), blank(tmp_path, "cpu" if start == "cpu" else "meta")
    quantize_linears(loaded, kind, **options)
    loaded = pickle.loads(pickle.dumps(copy.deepcopy(loaded)))
    if start == "to_empty":
        loaded.to_empty(device="cpu")
        if family == "llama3":
            loaded.tie_weights()  # Which to_empty has undone
    loaded.load_state_dict(tensors, assign=start == "meta")
    assert_same_model(loaded, model)


def test_smollm2_comes_back(tmp_path):
    model = AutoModel.from_pretrained(real_checkpoint().name)
    quantize_linears(model)
    tensors = stored_tensors(model, tmp_path)
    with torch.device("meta"):
        loaded = blank(tmp_path, "meta")
        quantize_linears(loaded)
    loaded.load_state_dict(tensors, assign=True)
    assert_same_model(loaded, model)
    assert_same_model(load(tmp_path), model)


@each_case
def test_from_pretrained_gives_the_same_model(tmp_path, family, kind, options):
    model = random_model(family).bfloat16()
    quantize_linears(model, kind, **options)
    model.save_pretrained(tmp_path)
    model = model.float()
    assert_near(load(tmp_path, dtype=torch.float32), model, 1e-2)
    if family != "qwen3-moe":  # The stock quantizer cannot read float experts beside 4-bit layers
        assert_near(load_stock(tmp_path), model, 0.04)


@pytest.mark.parametrize(
    ("family", "kind"),
    [(family, kind) for family in ("qwen3", "mixtral") for kind in ("gptq-reordered", "awq", "fp8-blocks")]
    + [("qwen3", "modelopt")],  # NVFP4 experts are refused
)
def test_a_checkpoint_of_another_format_is_saved_without_rounding(tmp_path, family, kind):
    write_quantised(family, kind, (CONFIGS | FP8_CONFIGS)[kind], tmp_path / "source")
    model = load(tmp_path / "source")
    model.save_pretrained(tmp_path / "saved")
    assert '"compressed-tensors"' in (tmp_path / "saved" / "config.json").read_text()
    assert_near(load(tmp_path / "saved"), model, 1e-3 if kind == "modelopt" else 0)


@each_case
def test_the_decoder_loads_the_folder(tmp_path, family, kind, options):
    model = random_model(family, torch.float16)
    quantize_linears(model, kind, **options)
    model.save_pretrained(tmp_path)
    ours, exact = (
        models.load(tmp_path, 1, 16, device="cpu", dtype=torch.float16)(TOKENS),
        model(TOKENS).logits,
    )
    assert (ours - exact).norm() < 0.01 * exact.norm()  # The rounding to 4 bits changes them by a third


def quantise_one_by_hand(model, folder):
    model.model.layers[0].mlp.up_proj = Fp4Linear.from_linear(model.model.layers[0].mlp.up_proj)


def load_gptq(model, folder):
    model.config.quantization_config = GPTQ
    load_linears(model, GPTQ, quantise_stored(stored_tensors(model, folder), "_proj")[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda model, folder: quantize_linears(model),
        lambda model, folder: quantize_linears(model.model.layers[1], Fp4Linear),
        quantise_one_by_hand,
        load_gptq,
    ],
    ids=["whole", "part", "by-hand", "gptq"],
)
def test_any_model_with_our_layers_is_saved_so(tmp_path, change):
    model = random_model("qwen2")
    twin = type(model)(model.config)
    change(model, tmp_path / "source")
    model.save_pretrained(tmp_path / "packed")
    assert_near(load(tmp_path / "packed"), model, 1e-5)

    twin.save_pretrained(tmp_path / "float")  # It shares the config
    assert "compressed-tensors" not in (tmp_path / "float" / "config.json").read_text()


def test_what_the_format_cannot_hold_is_refused_before_anything_is_written(tmp_path):
    model = random_model("qwen2")
    quantise_one_by_hand(model, tmp_path)
    model.model.layers[0].mlp.up_proj.alpha[0] *= 2
    with pytest.raises(ValueError, match="up_proj cannot be saved"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_layer_may_be_made_before_transformers_is_imported(tmp_path):
    program = """if True:
        import sys
        from decodeops.linear import Int4Linear
        layer = Int4Linear(128, 96, bias=False)
        assert "transformers" not in sys.modules
        from transformers import LlamaConfig, LlamaForCausalLM
        model = LlamaForCausalLM(LlamaConfig(vocab_size=96, hidden_size=128, num_hidden_layers=0))
        model.lm_head = layer
        model.save_pretrained(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert isinstance(load(tmp_path).lm_head, Int4Linear)


@pytest.mark.parametrize("kind", [Int4Linear, Fp4Linear])
def test_layers_that_transformers_stores_fused_are_saved_apart(tmp_path, kind):
    from transformers.core_model_loading import Chunk, WeightConverter

    model = random_model("qwen2")
    parts = ["mlp.gate_proj", "mlp.up_proj"]  # As from_pretrained notes that it has split a stored layer
    model._weight_conversions = [WeightConverter("mlp.gate_up_proj", parts, [Chunk(dim=0)])]
    quantize_linears(model, kind)
    tensors, loaded = stored_tensors(model, tmp_path), blank(tmp_path, "cpu")
    loaded.load_state_dict(load_linears(loaded, None, tensors), strict=False)
    assert_same_model(loaded, model)


def test_a_buffer_that_the_whole_model_computes_is_restored(tmp_path):
    sizes = {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
    model = randomised("falcon_h1", **SIZES, **sizes, ssm_multipliers=[0.5, 2.0, 1.0, 3.0, 0.25])
    quantize_linears(model)
    tensors, loaded = stored_tensors(model, tmp_path), blank(tmp_path, "meta")
    quantize_linears(loaded)
    loaded.load_state_dict(tensors, assign=True)
    assert_same_model(loaded, model)
