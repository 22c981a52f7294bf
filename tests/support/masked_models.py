"""Small random models whose queries do not see all earlier keys, each with the fault that is to be caught."""

import json
from typing import NamedTuple

import torch

from support import deepseek
from support.tensors import BF16

_SMALL = {
    "dtype": "bfloat16",
    "vocab_size": deepseek.VOCABULARY,
    "hidden_size": 384,
    "intermediate_size": 256,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_GEMMA = _SMALL | {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "num_hidden_layers": 2,  # The first has the window
    "sliding_window": 8,  # So short that each key counts
    "hidden_act": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 64,
    "attn_logit_softcapping": 5.0,
}
_LLAMA = _SMALL | {
    "model_type": "llama4_text",
    "num_hidden_layers": 4,  # All but the last have chunks
    "attention_chunk_size": 32,
    "interleave_moe_layer_step": 5,  # So none has experts
    "intermediate_size_mlp": 256,
    "use_qk_norm": False,
    "attn_temperature_tuning": False,
    "tie_word_embeddings": False,
}
_DEEPSEEK = deepseek.CONFIG | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "max_position_embeddings": 8192,
    "first_k_dense_replace": 2,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,  # The only one that SGLang's kernels take
}
# By the end of a matrix's name. Larger queries let a few keys stand out.
_GAINS = {"q_proj": 1.5, "q_b_proj": 3, "o_proj": 2, "lm_head": 2}


class Model(NamedTuple):
    config: dict
    fault: dict  # The change to the config that computes what the fault does
    lengths: list  # Of prompts
    noise: float  # A bound on the mean difference of a sampled token's log-probability between two servers


MODELS = {
    "window": Model(_GEMMA, {"sliding_window": 7}, [3, 8, 9, 40, 300], 0.05),
    "chunks": Model(_LLAMA, {"attention_chunk_size": 8192}, [5, 31, 32, 33, 100, 300], 0.05),
    # Rounding moves keys across the edge of the top 2048.
    "sparse": Model(_DEEPSEEK, {"index_topk": 8192}, [2040, 5000, 6000], 0.2),
}


def build(model, has_fault=False):
    """In Transformers, in fp32."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**model.config | (model.fault if has_fault else {}))
    built = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    gains = _GAINS | {"embed_tokens": config.hidden_size**0.5}
    for name, weight in built.requires_grad_(False).named_parameters():
        if weight.dim() == 2:
            weight.copy_(deepseek.matrix(name, *weight.shape, gains.get(name.split(".")[-2], 1)))
    if config.model_type == "gemma2":
        # Its head is its embedding, so a token would only ever predict itself, whatever attention does.
        # With entries of one size, and half of them negated by the last norm's 1 + w, that logit cancels.
        built.model.embed_tokens.weight.sign_().mul_(3 / 32)
        built.model.norm.weight[::2] = -2
    return built.eval()


def write_config(model, folder):
    config = model.config
    if config["model_type"] == "llama4_text":  # SGLang knows the chunks only of a whole Llama 4
        whole = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
        config = whole | {"dtype": "bfloat16", "text_config": config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write(model, folder):
    from safetensors.torch import save_file

    write_config(model, folder)
    tensors = {name: weight.to(BF16) for name, weight in build(model).named_parameters()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    deepseek.write_tokenizer(folder)
    return folder
