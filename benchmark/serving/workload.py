"""What the servers are timed on: the weights, the stock settings and the loads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmark.cases.attention import BATCHES
from benchmark.step.workload import GROUP_SIZE, PROMPT_LENGTH, SHAPES

LIMITS = {"requests": 128, "length": 4096, "chunk": 8192}
# Of the formats, only this one has no zero points, which dummy weights would fill with noise.
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
    "ignore": ["lm_head"],
}
MORE_STOCK_SETTINGS = {("vllm", "int4"): {"Marlin": "--linear-backend marlin"}}  # Hopper's default is Machete


class Load(NamedTuple):
    name: str
    lengths: Sequence[int]  # Of the prompts


def uniform_batch(batch: int) -> Load:
    return Load(f"batch {batch}", [PROMPT_LENGTH] * batch)


_UNIFORM = [uniform_batch(batch) for batch in (1, 8, 32, 128)]
STEPS = {"int4": _UNIFORM, "bf16": [*_UNIFORM, Load("trace64", BATCHES["trace64"])]}
# With bf16 weights, the plugins take no part in a prefill.
PREFILLS = {"int4": [Load("4 x 2048 tokens", [2048] * 4)], "bf16": []}


def model_config(shape: str, weights: str) -> dict[str, Any]:
    config = SHAPES[shape] | {"dtype": "bfloat16", "max_position_embeddings": LIMITS["length"]}
    return config | ({"quantization_config": INT4} if weights == "int4" else {})


def draft_config(shape: str) -> dict[str, Any]:
    """For an engine that cannot speculate without a draft model: one that takes next to no time."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    return model_config(shape, "bf16") | sizes | {"num_hidden_layers": 1}


def token_bytes(shape: str) -> int:
    """K and V in bf16, for every layer."""
    config = SHAPES[shape]
    head_size = config["hidden_size"] // config["num_attention_heads"]
    return config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head_size * 2
