"""Small random models that transformers has saved, and a real one."""

import json
import os

import pytest
import torch

from decodeops import models

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 96
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "eos_token_id": None,
}
# The original contexts are so short that the scalings matter within a test's few dozen tokens.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 5e5, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 256.0, "rope_theta": 1e6, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
SLIDING = {"use_sliding_window": True, "sliding_window": 8}
FAMILIES = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 64}),
    "qwen2-window": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "llama-biases": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MIXTURES = {
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 64}),
    "qwen3-moe-listed": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1], "moe_intermediate_size": 40}),
    "qwen3-moe-window": ("qwen3_moe", EXPERTS | SLIDING),
    "qwen3-moe-stepped": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2, "attention_bias": True}),
}


def random_model(family, dtype=torch.bfloat16):
    """In fp32, with values that `dtype` holds. transformers would leave the norms 1 and the biases 0."""
    model_type, settings = json.loads(json.dumps((FAMILIES | MIXTURES)[family]))
    return randomised(model_type, dtype, **SIZES, **settings)


def randomised(model_type, dtype=torch.bfloat16, /, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(1 if "norm" in name else 0, 0.2 if weight.dim() == 1 else 0.1, generator=generator)
        weight.copy_(weight.to(dtype))
    return model


def save(family, folder, dtype=torch.bfloat16, **options):
    random_model(family, dtype).to(dtype).save_pretrained(folder, **options)
    return folder


def stored_tensors(model, folder, **options):
    """What `save_pretrained` writes."""
    model.save_pretrained(folder, **options)
    load = pytest.importorskip("safetensors.torch").load
    return {
        name: each for path in folder.glob("*.safetensors") for name, each in load(path.read_bytes()).items()
    }


def transformers_logits(folder, tokens, dtype):
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    with torch.no_grad():
        return auto.from_pretrained(folder, dtype=dtype)(tokens).logits.float()


def random_tokens(*shape, seed=0):
    return torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def real_checkpoint():
    """DECODEOPS_TEST_MODEL may name a folder that holds all of SmolLM2, its tokenizer too."""
    pytest.importorskip("transformers")
    if folder := os.environ.get("DECODEOPS_TEST_MODEL"):
        return models.Checkpoint(folder)
    try:
        checkpoint = models.Checkpoint(REAL_MODEL)
        checkpoint.tensors()
    except OSError as error:
        pytest.skip(f"cannot download {REAL_MODEL}: {error}")
    return checkpoint
