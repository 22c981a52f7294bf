"""The models and the steps that both the library's decoder and the engines' servers are timed on."""

import random
from collections.abc import Sequence
from typing import Any

# As in each model's config.json, less what has no bearing on a step's time.
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    },
    "Qwen2.5-0.5B": {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
}
MIXTURES: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
ALL_SHAPES = SHAPES | MIXTURES
# The formats of each shape's blocks. The head is always bf16.
WEIGHTS = {
    "Llama-3.1-8B": ("int4", "fp8", "bf16"),
    "Qwen2.5-0.5B": ("int4",),
    "Qwen3-30B-A3B": ("int4", "fp8"),
}
GROUP_SIZE = 128
PROMPT_LENGTH = 257  # One token more than whole pages, so that a server's prefix cache holds all the rest
UNTIMED_TOKENS = 32  # Enough for every request to have joined a server's batch
TIMED_STEPS = 64
FIRST_CONTEXT = PROMPT_LENGTH + UNTIMED_TOKENS
MEAN_CONTEXT = FIRST_CONTEXT + TIMED_STEPS // 2
LONG_CONTEXT = 32000
REPEATS = 3


def random_prompts(shape: str, lengths: Sequence[int], seed: int = 0) -> list[list[int]]:
    draw, vocabulary = random.Random(seed), range(ALL_SHAPES[shape]["vocab_size"])
    return [draw.choices(vocabulary, k=length) for length in lengths]
