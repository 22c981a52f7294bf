"""What the servers are timed on: the model, the loads and their targets."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmark.cases.attention import BATCHES
from benchmark.step.workload import GROUP_SIZE, PROMPT_LENGTH, SHAPES

SHAPE = SHAPES["Llama-3.1-8B"]
LIMITS = {"requests": 128, "length": 4096, "chunk": 8192, "token_bytes": 128 * 1024}
TIMED_STEPS = 128
UNTIMED_TOKENS = 32  # Enough for every request to have joined the batch
ROUNDS = 5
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
    lengths: Sequence[int]
    target: float  # The least speed-up over the best stock setting
    is_prefill: bool = False


LOADS = {
    "int4": [
        Load("batch 1", [PROMPT_LENGTH], 1.2),
        Load("batch 16", [PROMPT_LENGTH] * 16, 1.05),
        Load("batch 128", [PROMPT_LENGTH] * 128, 1 / 1.1),
        Load("prefill of 4 x 2048", [2048] * 4, 1 / 1.1, is_prefill=True),
    ],
    "bf16": [Load("trace64", BATCHES["trace64"], 1.0)],
}
