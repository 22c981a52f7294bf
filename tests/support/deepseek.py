"""A random DeepSeek-V3 of two layers, whose attention, dense layers and experts all move the logits."""

import json

import torch

from support.engines import FP8_CONFIGS, store
from support.tensors import BF16, Random

VOCABULARY, HIDDEN, HEADS, EXPERTS, EXPERT_SIZE, QUERY_RANK = 512, 512, 16, 8, 256, 256
CACHED_BYTES = 2 * 576 * 2  # For a token
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": QUERY_RANK,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 1024,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "first_k_dense_replace": 1,
    "intermediate_size": EXPERT_SIZE,
    "moe_layer_freq": 1,
    "moe_intermediate_size": EXPERT_SIZE,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def write_config(folder, kind):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | ({"quantization_config": FP8_CONFIGS[kind]} if kind else {})
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def matrix(name, outputs, inputs, gain=1.0):
    """Multiplies the size of a vector's elements by about `gain`."""
    values = Random(name).normal((outputs, inputs))
    return (values * gain / values.std() / inputs**0.5).to(BF16)


def _projections():
    """Those that a checkpoint quantises: the name, outputs, inputs and gain of each."""
    for layer in range(2):
        attention = f"model.layers.{layer}.self_attn"
        yield f"{attention}.q_a_proj", QUERY_RANK, HIDDEN, 1
        yield f"{attention}.q_b_proj", HEADS * 192, QUERY_RANK, 1.5  # So that a few keys stand out
        yield f"{attention}.kv_a_proj_with_mqa", 576, HIDDEN, 1
        yield f"{attention}.kv_b_proj", HEADS * 256, 512, 1
        yield f"{attention}.o_proj", HIDDEN, HEADS * 128, 2
    experts = ["shared_experts", *(f"experts.{index}" for index in range(EXPERTS))]
    for mlp in ["model.layers.0.mlp", *(f"model.layers.1.mlp.{expert}" for expert in experts)]:
        yield f"{mlp}.gate_proj", EXPERT_SIZE, HIDDEN, 1
        yield f"{mlp}.up_proj", EXPERT_SIZE, HIDDEN, 1
        yield f"{mlp}.down_proj", HIDDEN, EXPERT_SIZE, 1


def _other_tensors():
    norms = {"model.norm": HIDDEN}
    for layer in ("model.layers.0", "model.layers.1"):
        norms |= {f"{layer}.input_layernorm": HIDDEN, f"{layer}.post_attention_layernorm": HIDDEN}
        norms |= {f"{layer}.self_attn.q_a_layernorm": QUERY_RANK, f"{layer}.self_attn.kv_a_layernorm": 512}
    return {f"{name}.weight": torch.ones(size, dtype=BF16) for name, size in norms.items()} | {
        "model.embed_tokens.weight": matrix("embedding", VOCABULARY, HIDDEN, HIDDEN**0.5),
        "model.layers.1.mlp.gate.weight": matrix("router", EXPERTS, HIDDEN, 2),
        "model.layers.1.mlp.gate.e_score_correction_bias": Random("bias").uniform((EXPERTS,), 0, 0.05),
        "lm_head.weight": matrix("head", VOCABULARY, HIDDEN, 2),
    }


def write_model(folder, kind, dequantized=False):
    """With FP8 weights of a kind in FP8_CONFIGS, with the values that those have, or in bf16 for None."""
    from safetensors.torch import save_file

    write_config(folder, None if dequantized else kind)
    tensors = _other_tensors()
    for name, *shape in _projections():
        stored, values = store(kind, matrix(name, *shape))
        stored = {"weight": values} if dequantized else stored
        tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w2"))
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w0", eos_token="w1").save_pretrained(folder)
