"""What both engines run. It imports no library, so that each engine can bring its own."""

import random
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
GROUP_SIZE = 128
PROMPT_LENGTH, UNTIMED_TOKENS, TIMED_STEPS = 390, 2, 256
NEW_TOKENS = UNTIMED_TOKENS + TIMED_STEPS
MEAN_CONTEXT = PROMPT_LENGTH + UNTIMED_TOKENS + TIMED_STEPS // 2
MAX_LENGTH = 1024
REPEATS = 3


def random_prompts(shape: str, batch: int) -> list[list[int]]:
    draw, vocabulary = random.Random(0), range(SHAPES[shape]["vocab_size"])
    return [draw.choices(vocabulary, k=PROMPT_LENGTH) for _ in range(batch)]
