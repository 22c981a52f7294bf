"""Reading a model's files, and refusing bad ones with one line that names the cause."""

import json

import pytest
import torch

from decodeops import cli, models
from decodeops.models import checkpoint as checkpoint_module
from support.models import (
    EXPERTS,
    FAMILIES,
    LLAMA3,
    SIZES,
    SLIDING,
    edit_config,
    random_model,
    random_tokens,
    save,
    stored_tensors,
)
from support.weights import quantise_stored

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
MOE = {"model_type": "qwen3_moe", **EXPERTS}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5a' * 32}\nsize 269060552\n"
YARN = {"rope_type": "yarn", "factor": 4}


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Checks that `load` raises before it builds a model."""
    monkeypatch.setattr(
        checkpoint_module, "Decoder", lambda *args, **options: pytest.fail("memory was spent")
    )

    def check(error, message, **options):
        with pytest.raises(error, match=message) as caught:
            models.load(tmp_path, **options)
        assert "\n" not in str(caught.value)

    return check


def edit_weights(folder, changes):
    safetensors, path = pytest.importorskip("safetensors.torch"), folder / "model.safetensors"
    tensors = safetensors.load(path.read_bytes()) | changes
    safetensors.save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "architectures="),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (SLIDING | {"max_window_layers": "1"}, "max_window_layers must be an integer, got '1'"),
        (SLIDING | {"layer_types": ["sliding_attention"]}, "layer_types must list the 2 layers, got 1"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window must be a positive integer, got 0"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window=8 is not supported .* at most 8"),
        ({"model_type": "llama", "attention_chunk_size": 8}, "attention_chunk_size=8"),
        (MOE | {"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ({"model_type": "llama", "is_causal": False}, "is_causal=False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"kv_sharing_modes": ["own", "reuse"]}, "kv_sharing_modes"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ({"compression_config": GPTQ | {"bits": 8}}, "bits=8"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 8}}, "low_freq_factor must be at most"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types='sliding_attention'"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}, "auto_map"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale=0.7"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"head_dim": 20}, "head_dim=20"),
        ({"head_dim": 1024}, "head_dim=1024"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
        ({"quantization_config": GPTQ | {"bits": 8}}, "bits=8"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"hidden_size": None}, "hidden_size must be a positive integer, got None"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps must be a positive number"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false, got 'false'"),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4}},
            "rope_scaling hides the rope_theta",
        ),
        ({"num_hidden_layers": True}, "num_hidden_layers must be a positive integer, got True"),
        (MOE | {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000 is not supported"),
        ({"layer_types": 3}, "layer_types must be a list, got 3"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta must be above 1 with rope_type='yarn', got 1"),
        ({"rope_scaling": YARN | {"factor": 1e308}}, "factor must be a positive number that fp32 can hold"),
        ({"rope_scaling": YARN, "max_position_embeddings": 10**400}, "max_position_embeddings=1000"),
        ({"model_type": "qwen2_moe"}, "model_type='qwen2_moe'"),
        (MOE | {"num_experts": 1025}, "num_experts=1025 is not supported: the limit is 1024"),
        (MOE | {"num_experts": 64, "num_experts_per_tok": 33}, "num_experts_per_tok=33 is not supported"),
        (MOE | {"num_experts_per_tok": 9}, "num_experts_per_tok must be at most the 8 experts, got 9"),
        (MOE | {"moe_intermediate_size": 60}, "moe_intermediate_size=60"),
        (MOE | {"mlp_only_layers": ["0"]}, "mlp_only_layers must be a list of integers"),
        (MOE | {"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive integer"),
        (MOE | {"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
        (MOE | {"quantization_config": GPTQ | {"desc_act": True}}, "desc_act.* not supported for experts"),
    ],
)
def test_a_config_is_refused_by_name_before_the_weights_are_looked_for(refused, tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", **SIZES, **changes}))
    refused(ValueError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"intermediate_size": 256},
            r"0.mlp.gate_proj.weight must be \[256, 128\] by the config, got \[192, 128\]",
        ),
        ({"num_key_value_heads": 4}, "k_proj.weight must be"),
        ({"vocab_size": 100}, "embed_tokens.weight must be"),
        ({"num_hidden_layers": 3}, "num_hidden_layers=3, but the weights hold 2 layers"),
        ({"num_hidden_layers": 1}, "num_hidden_layers=1, but the weights hold 2 layers"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        (
            {"model_type": "llama", "architectures": None},
            r"hold .*proj.bias, for which the config has no place",
        ),
    ],
)
def test_a_config_that_disagrees_with_the_weights(refused, tmp_path, changes, message):
    edit_config(save("qwen2", tmp_path), **changes)
    refused(ValueError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_local_experts": 9}, r"0.mlp.gate.weight must be \[9, 128\] by the config, got \[8, 128\]"),
        ({"moe_intermediate_size": 32}, r"experts.0.gate_proj.weight must be \[32, 128\]"),
        ({"mlp_only_layers": [1]}, "lack model.layers.1.mlp.gate_proj.weight"),
    ],
)
def test_a_config_that_disagrees_with_the_experts(refused, tmp_path, changes, message):
    edit_config(save("qwen3-moe", tmp_path), **changes)
    refused(ValueError, message)


def test_surplus_and_misshapen_experts(refused, tmp_path):
    shared, stack = "model.layers.0.mlp.shared_expert.up_proj.weight", "model.layers.0.mlp.experts.down_proj"
    edit_weights(save("qwen3-moe", tmp_path), {shared: torch.zeros(64, 128)})
    refused(ValueError, f"hold {shared}, for which the config has no place")
    edit_weights(tmp_path, {shared: None, stack: torch.zeros(128, 64)})
    refused(ValueError, rf"{stack} must be \[experts, outputs, inputs\], got \[128, 64\]")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.act_fn.scales",
        "model.layers.0.self_attn.sinks",
        "model.layers.1.mlp.up_proj.pre_quant_scale",
        "model.layers.1.mlp.up_proj.weight_scale_inv",
        "model.layers.1.mlp.up_proj.qweight",
        "model.layers.1.mlp.down_proj.pre_quant_scale",
        "logit_scale",
    ],
)
def test_a_tensor_of_any_name_that_would_be_dropped(refused, tmp_path, name):
    tensors, _ = quantise_stored(stored_tensors(random_model("qwen2"), tmp_path), "down_proj")
    pytest.importorskip("safetensors.torch").save_file(
        tensors | {name: torch.ones(128)}, tmp_path / "model.safetensors"
    )
    edit_config(tmp_path, quantization_config=GPTQ | {"group_size": 64})
    refused(ValueError, f"hold {name}, for which the config has no place")


def logits_of(folder):
    return models.load(folder, 1, 16, device="cpu")(random_tokens(1, 4))


def test_spare_tensors_and_settings_change_nothing(tmp_path):
    expected = logits_of(save("llama3", tmp_path))
    kinds = "rotary_emb.inv_freq", "k_scale", "v_proj.v_scale", "o_proj.input_scale"
    edit_weights(tmp_path, {f"model.layers.0.self_attn.{kind}": torch.ones(1) for kind in kinds})
    edit_config(tmp_path, is_llama_config=True, unsloth_version="2025", is_causal=True, sliding_window=None)
    assert torch.equal(logits_of(tmp_path), expected)


def test_the_config_may_name_the_weights_file(tmp_path):
    expected = logits_of(save("qwen2", tmp_path))
    (tmp_path / "tuned.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes())
    edit_weights(tmp_path, {"model.norm.weight": torch.ones(128)})
    edit_config(tmp_path, transformers_weights="tuned.safetensors")
    assert torch.equal(logits_of(tmp_path), expected)


def test_a_tensor_that_is_stored_twice_with_other_values(refused, tmp_path):
    stack = "model.layers.0.mlp.experts.down_proj"
    edit_weights(save("qwen3-moe", tmp_path), {stack: torch.ones(8, 128, 64)})
    refused(ValueError, f"and other values for it in {stack}")

    (tmp_path / "model.safetensors").rename(tmp_path / "first.safetensors")
    pytest.importorskip("safetensors.torch").save_file(
        {stack: torch.ones(1)}, tmp_path / "second.safetensors"
    )
    shards = {"model.norm.weight": "first.safetensors", stack: "second.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    refused(ValueError, f"second.safetensors holds {stack}, for which another shard has other values")


def test_an_adapter_is_refused_with_or_without_its_base_model(refused, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(models.UnsupportedModel, "adapter_config.json.*merge_and_unload")
    save("qwen2", tmp_path)
    refused(models.UnsupportedModel, "adapter_config.json.*merge_and_unload")


def test_missing_and_mistyped_tensors(refused, tmp_path):
    layer = "model.layers.1.mlp.up_proj"
    edit_weights(save("qwen2", tmp_path), {f"{layer}.weight": None})
    refused(ValueError, f"lack {layer}.weight")
    edit_weights(tmp_path, {f"{layer}.qweight": torch.zeros(8, 192, dtype=torch.int32)})
    refused(ValueError, f"{layer} is quantised, but the config has no quantization_config")
    edit_config(tmp_path, quantization_config=GPTQ)
    refused(ValueError, rf"{layer}.qweight must be \[16, 192\] by the config, got \[8, 192\]")
    edit_weights(tmp_path, {f"{layer}.qweight": torch.zeros(16, 192, dtype=torch.int32)})
    refused(ValueError, f"lack {layer}.scales")
    edit_weights(tmp_path, {f"{layer}.scales": torch.zeros(1, 192)})  # Of a group_size of 128
    refused(ValueError, rf"{layer}.scales must be \[4, 192\] by the config, got \[1, 192\]")
    edit_weights(
        tmp_path,
        {f"{layer}.scales": torch.zeros(4, 192), f"{layer}.qzeros": torch.zeros(4, 24, dtype=torch.int32)},
    )
    edit_config(tmp_path, quantization_config=GPTQ | {"desc_act": True})
    refused(ValueError, f"lack {layer}.g_idx")
    refused(ValueError, "quantised already", quantize="int4")


def test_unfinished_and_renamed_tensors(refused, tmp_path):
    norm = "model.norm.weight"
    edit_weights(save("qwen2", tmp_path), {norm: torch.zeros(128)})
    refused(ValueError, f"{norm} is all zeros, as after a download that did not finish")
    edit_weights(tmp_path, {norm: None, f"_orig_mod.{norm}": torch.ones(128)})
    refused(ValueError, f"lack {norm}, which the config calls for; they have _orig_mod.{norm}")


def test_a_tied_matrix_may_have_the_heads_name(tmp_path):
    checkpoint, embedding = models.Checkpoint(save("qwen2", tmp_path)), "model.embed_tokens.weight"
    expected = models.generate(models.load(checkpoint, 1, 16, device="cpu"), [[1, 2]], 4)
    edit_weights(tmp_path, {"lm_head.weight": checkpoint.tensors()[embedding].clone(), embedding: None})
    assert models.generate(models.load(tmp_path, 1, 16, device="cpu"), [[1, 2]], 4) == expected


def test_damaged_and_missing_files(refused, tmp_path):
    shard = max(save("qwen2", tmp_path, max_shard_size="200KB").glob("*.safetensors"))
    for size in (shard.stat().st_size - 1, 20, 0):
        shard.write_bytes(shard.read_bytes()[:size])
        refused(ValueError, f"{shard.name} is truncated or damaged, at {size:,} bytes")
    shard.write_text(LFS_POINTER)
    refused(ValueError, f"{shard.name} is a Git LFS pointer.*git lfs pull")
    shard.write_text("<!DOCTYPE html><title>Sign in</title>")
    refused(ValueError, f"{shard.name} is a web page")
    shard.unlink()
    shard.symlink_to("../../blobs/5af5")
    refused(OSError, f"{shard.name} is a link to ../../blobs/5af5, which does not exist")
    shard.unlink()
    refused(FileNotFoundError, f"index.json names is missing: .* has no {shard.name}")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": null}}')
    refused(ValueError, "index.json must have a weight_map")
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "pytorch_model.bin")
    refused(FileNotFoundError, "though it has model-0000.*pickles are not read")
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        models.Checkpoint(tmp_path).tokenizer()
    (tmp_path / "config.json").write_text('{"model_type": ')
    refused(ValueError, "config.json is not valid JSON")
    (tmp_path / "config.json").unlink()
    refused(FileNotFoundError, "has no config.json")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name on the hub"):
        models.load(tmp_path / "nowhere")


def test_bad_arguments(refused, tmp_path):
    save("qwen2", tmp_path, torch.float32)
    refused(models.UnsupportedModel, "cannot run in torch.float32: choose a dtype")
    refused(ValueError, "max_length must be from 1 to the model's 16384, got 16385", max_length=16385)
    refused(ValueError, "dtype must be torch.bfloat16 or torch.float16, got 'bfloat16'", dtype="bfloat16")
    refused(ValueError, "batch_size must be at least 1", batch_size=0)
    refused(ValueError, "quantize must be 'int4' or 'nvfp4' or 'fp8', got 'int8'", quantize="int8")


def test_a_folder_may_start_at_home_and_a_file_is_no_folder(tmp_path, monkeypatch):
    save("qwen2", tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert models.Checkpoint("~/model").config.layers == 2
    with pytest.raises(NotADirectoryError, match="is a file: give the folder"):
        models.load("~/model/model.safetensors")


@pytest.mark.parametrize("file", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"])
def test_each_producers_own_quantisation_file_is_found(tmp_path, file):
    (save("qwen2", tmp_path) / file).write_text(json.dumps(GPTQ))
    assert models.files.separate_quantization(str(tmp_path)) == GPTQ


def save_with_tokenizer(folder, max_shard_size="200KB"):
    tokenizer = pytest.importorskip("transformers").Qwen2Tokenizer(
        vocab={
            piece: i for i, piece in enumerate(["<|endoftext|>", "Ċ", "h", "i", "hi", "ï", "»", "¿", "č"])
        },
        merges=[("h", "i")],
    )
    tokenizer.chat_template = "{{ messages[0].content }}\nh"
    tokenizer.save_pretrained(save("qwen2", folder, max_shard_size=max_shard_size))
    return folder


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("tokenizer.json", b"{}", "cannot load the tokenizer of"),
        ("tokenizer.json", LFS_POINTER.encode(), "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.model", LFS_POINTER.encode(), "tokenizer.model is a Git LFS pointer"),
        ("tokenizer_config.json", b'{"eos_token": ', "tokenizer_config.json is not valid JSON"),
        ("chat_template.jinja", "café".encode("cp1252"), "chat_template.jinja is not valid UTF-8, at byte 3"),
    ],
    ids=range(5),
)
def test_a_damaged_tokenizer_is_named(tmp_path, file, contents, message):
    (save_with_tokenizer(tmp_path) / file).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        models.Checkpoint(tmp_path).tokenizer()


def test_files_that_windows_saved_mean_the_same(tmp_path):
    def read():
        checkpoint = models.Checkpoint(tmp_path)
        return (
            models.encode_prompt(checkpoint.tokenizer(), "hi"),
            checkpoint.config,
            set(checkpoint.tensors()),
        )

    save_with_tokenizer(tmp_path)
    plain = read()
    assert plain[0] == [4, 1, 2]
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert read() == plain


def test_a_tokenizer_of_another_model_is_refused_before_loading(refused, tmp_path, capsys):
    edit_config(save_with_tokenizer(tmp_path), vocab_size=4)
    assert cli.main(["generate", "hi", "--model", str(tmp_path)]) == 1
    assert "the tokenizer gives the id 4, but the config has vocab_size=4" in capsys.readouterr().err


def test_the_command_names_the_generation_settings_that_it_does_not_use(tmp_path, capsys):
    settings = {"do_sample": True, "repetition_penalty": 1.1, "num_beams": 1}
    (save_with_tokenizer(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    assert cli.main(["generate", "hi", "--model", str(tmp_path), "--max-new-tokens", "1"]) == 0
    assert "suggests do_sample=True, repetition_penalty=1.1, but" in capsys.readouterr().err


def test_ctrl_c_inside_an_op_ends_the_command_quietly(tmp_path, capsys, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    save_with_tokenizer(tmp_path)
    monkeypatch.setattr(torch.Tensor, "rsqrt", interrupt)
    assert cli.main(["generate", "hi", "--model", str(tmp_path), "--device", "cpu"]) == 130
    assert "Traceback" not in capsys.readouterr().err


def test_the_command_fails_when_later_logits_are_not_finite(tmp_path, capsys):
    options = ["generate", "hi", "--model", str(tmp_path), "--dtype", "float16", "--max-new-tokens", "4"]
    prompt = models.encode_prompt(models.Checkpoint(save_with_tokenizer(tmp_path, "1GB")).tokenizer(), "hi")
    embedding = torch.full((96, 128), 1e6)  # Beyond float16, for all but the prompt's tokens
    embedding[prompt] = 1
    head = torch.zeros(96, 128)
    head[50], head[51] = 1, -1  # One of them is the first new token
    edit_weights(tmp_path, {"model.embed_tokens.weight": embedding, "lm_head.weight": head})
    edit_config(tmp_path, tie_word_embeddings=False)
    assert cli.main(options) == 1
    assert "after 1 new tokens, are not finite" in capsys.readouterr().err


def test_weights_that_were_never_downloaded_are_not_said_to_be_absent(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--someone--model", "0" * 40
    (save("qwen2", cached / "snapshots" / commit) / "model.safetensors").unlink()
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with pytest.raises(FileNotFoundError, match="safetensors is not in the cache, and the download failed"):
        models.load("someone/model")


def test_a_tied_head_may_be_stored_if_it_is_the_embedding(tmp_path):
    edit_weights(save("qwen2", tmp_path), {"lm_head.weight": random_model("qwen2").lm_head.weight.bfloat16()})
    model = models.load(tmp_path, device="cpu")
    assert model.head.weight is model.embedding


def test_a_tied_head_that_is_not_the_embedding(refused, tmp_path):
    edit_weights(
        save("qwen2", tmp_path), {"lm_head.weight": -random_model("qwen2").lm_head.weight.bfloat16()}
    )
    refused(ValueError, "tie_word_embeddings, but the head differs")


def test_the_end_tokens_are_those_of_the_generation_config(tmp_path):
    edit_config(save("qwen2", tmp_path), eos_token_id=5)
    assert models.Checkpoint(tmp_path).config.end_tokens == (5,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 5]}')
    assert models.Checkpoint(tmp_path).config.end_tokens == (7, 5)


def test_older_configs_keep_theta_apart_from_the_scaling():
    new = {"model_type": "llama", **SIZES, "rope_parameters": LLAMA3}
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    old = {"model_type": "llama", **SIZES, "rope_theta": LLAMA3["rope_theta"], "rope_scaling": scaling}
    assert models.ModelConfig.from_json(old) == models.ModelConfig.from_json(new)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rotary_table_is_right_at_far_positions(family):
    twin = random_model(family)
    config, theirs = models.ModelConfig.from_json(twin.config.to_dict()), twin.model.rotary_emb
    angles = 16383 * theirs.inv_freq.double()
    expected = theirs.attention_scaling * torch.cat([angles.cos(), angles.sin()])
    errors = (config.rotary.table(16384, config.head_size)[-1] - expected).abs()
    assert errors.le(2**-21 * (1 + angles.repeat(2))).all()  # Their frequencies are a few fp32 ulps off
