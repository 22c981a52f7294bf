"""What the servers are timed on: the weights, the stock settings and the loads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmark.cases.attention import BATCHES
from benchmark.step.workload import ALL_SHAPES, GROUP_SIZE, MIXTURES, PROMPT_LENGTH

LIMITS = {"requests": 128, "length": 4096, "chunk": 8192}
# Of the formats, only this one has no zero points, which dummy weights would fill with noise.
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8_ROWS = {
    "weights": _FP8 | {"strategy": "channel"},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
STOCK_NAMES = "Marlin", "Humming"


def _compressed(layout: str, group: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }


def _quantization(shape: str, weights: str) -> dict[str, Any]:
    """FP8 is as such models are published: by row, but by block with experts."""
    if weights == "int4":
        return _compressed("pack-quantized", {"weights": _WEIGHTS})
    if shape not in MIXTURES:
        return _compressed("float-quantized", _FP8_ROWS)
    routers = [f"model.layers.{index}.mlp.gate" for index in range(MIXTURES[shape]["num_hidden_layers"])]
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return blocks | {"modules_to_not_convert": ["lm_head", *routers]}


def stock_settings(engine: str, shape: str, weights: str, names: Sequence[str]) -> dict[str, str]:
    """The flags of the default, and of those named settings that differ from it for these weights."""
    flags = {}
    if engine == "vllm" and weights == "int4":  # Hopper's default is Machete there, and Marlin in SGLang
        flags["Marlin"] = "--linear-backend marlin"
    if engine == "vllm" and weights != "bf16":
        flags["Humming"] = "--linear-backend humming" + " --moe-backend humming" * (shape in MIXTURES)
    elif weights != "bf16":
        flags["Humming"] = "--quantization humming"
    return {"default": ""} | {name: flags[name] for name in names if name in flags}


class Load(NamedTuple):
    name: str
    lengths: Sequence[int]  # Of the prompts


def uniform_batch(batch: int) -> Load:
    return Load(f"batch {batch}", [PROMPT_LENGTH] * batch)


_UNIFORM = [uniform_batch(batch) for batch in (1, 8, 32, 128)]
STEPS = {"int4": _UNIFORM, "fp8": _UNIFORM, "bf16": [*_UNIFORM, Load("trace64", BATCHES["trace64"])]}
PREFILLS = {weights: [Load("4 x 2048 tokens", [2048] * 4)] for weights in STEPS}
BATCH_SIZES = sorted({len(load.lengths) for loads in STEPS.values() for load in loads})


def model_config(shape: str, weights: str, layers: int | None = None) -> dict[str, Any]:
    config: dict[str, Any] = {"architectures": ["Qwen3MoeForCausalLM"]} if shape in MIXTURES else {}
    config |= ALL_SHAPES[shape] | {"dtype": "bfloat16", "max_position_embeddings": LIMITS["length"]}
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    return config | ({} if weights == "bf16" else {"quantization_config": _quantization(shape, weights)})


def draft_config(shape: str) -> dict[str, Any]:
    """For an engine that cannot speculate without a draft model: one that takes next to no time."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    return model_config(shape, "bf16", layers=1) | sizes


def token_bytes(config: dict[str, Any]) -> int:
    """K and V in bf16, for every layer."""
    head_size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head_size * 2
