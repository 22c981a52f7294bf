"""Small random models for the engines' whole decode steps, and what Transformers makes of them."""

import copy
import os
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import decodeops
from support import deepseek, engines
from support.models import LLAMA3, randomised
from support.tensors import BF16, F32, Random

_SIZES = {
    "vocab_size": deepseek.VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
_GATED_DELTA = {
    "head_dim": 64,
    "shared_expert_intermediate_size": 256,
    "initializer_range": 0.05,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 3},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": _EXPERTS | {"head_dim": 64},
    "olmo2": {},  # Its norms follow its products, so it has no whole steps
}
# A family, and the kind of its weights.
CASES = [
    ("llama", None),
    ("llama", "gptq"),
    ("llama", "gptq-reordered"),
    ("llama", "modelopt"),
    ("qwen2", "awq"),
    ("qwen3", "fp8-rows"),
    ("qwen3_moe", "compressed"),
    ("qwen3_moe", "fp8-rows"),
    ("qwen3_moe", engines.MIXED),
]


class Checkpoint(NamedTuple):
    folder: object
    model: object  # In Transformers, in fp32, with the values that the checkpoint stands for


def write(family, kind, folder):
    from transformers import AutoModelForCausalLM

    if family == "qwen3_next":
        return _write_hybrid(folder / "bf16")
    if family == "gpt_oss":
        return _write_gpt_oss(folder / "mxfp4")
    model = randomised(family, **_SIZES, **copy.deepcopy(FAMILIES[family]))
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "embed" not in name and "mlp.gate." not in name:
            weight.mul_(0.5)  # A gain below 1, under which rounding errors do not grow
    stored = plain = folder / "bf16"
    model.to(BF16).save_pretrained(plain)
    deepseek.write_tokenizer(plain)
    if kind:
        stored, plain = (engines.write_model(kind, plain, folder / f"{kind}-{x}", x) for x in (False, True))
    return Checkpoint(stored, AutoModelForCausalLM.from_pretrained(plain, dtype=F32).requires_grad_(False))


def _write_hybrid(folder):
    """By its own classes, since the engines register configs of theirs for it."""
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

    torch.manual_seed(0)
    model = (
        Qwen3NextForCausalLM(Qwen3NextConfig(**_SIZES, **_EXPERTS, **_GATED_DELTA))
        .eval()
        .requires_grad_(False)
    )
    model.model.layers[0].linear_attn.A_log.fill_(-2)  # So that a state outlasts a few tokens
    for weight in model.parameters():
        weight.copy_(weight.to(BF16))
    copy.deepcopy(model).to(BF16).save_pretrained(folder)
    deepseek.write_tokenizer(folder)
    return Checkpoint(folder, model)


def _write_gpt_oss(folder):
    """With MXFP4 experts, whose gates often pass their limit. Marlin pads both of their sizes."""
    from safetensors.torch import save_file

    sizes = _SIZES | {"hidden_size": 320, "intermediate_size": 192, "head_dim": 64, "sliding_window": 32}
    model = randomised("gpt_oss", **sizes, num_local_experts=32, num_experts_per_tok=4, swiglu_limit=7.0)
    tensors = {name: each.to(BF16) for name, each in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            (experts, inputs, outputs), random = weight.shape, Random(name)
            blocks = random.integers((experts, outputs, inputs // 32, 16), 0, 256).byte()
            scales = random.integers(blocks.shape[:-1], 0, 3).byte() + (122 if "gate" in name else 115)
            weight.copy_(decodeops.dequantize_fp4(blocks.flatten(2), scales, out_dtype=F32).mT)
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], BF16
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    deepseek.write_tokenizer(folder)
    return Checkpoint(folder, model)


def assert_experts_match(run, checkpoint):
    """`run` takes x and the first layer's router logits."""
    mlp = checkpoint.model.model.layers[0].mlp
    x = Random("experts").normal((9, checkpoint.model.config.hidden_size), BF16)
    expected, _ = mlp(x[None].float())
    assert_close_in_norm(run(x, F.linear(x.float(), mlp.router.weight, mlp.router.bias)), expected[0])


def texts(requests, length=6):
    return Random("texts").integers((requests, length), 0, deepseek.VOCABULARY)


def assert_logits_match(logits, checkpoint, tokens, noise=0.02):
    """The median, since rounding sends a few tokens to another expert. A wrong step is off by about 1."""
    expected = checkpoint.model(tokens).logits
    errors = (logits.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors[:, 1:].median() < noise and errors.max() < 20 * noise


def count_calls(monkeypatch, op):
    """A list that gets an entry for each call of `decodeops.<op>`."""
    calls, real = [], getattr(decodeops, op)
    monkeypatch.setattr(decodeops, op, lambda *args, **options: calls.append(op) or real(*args, **options))
    return calls


def device_for_triton(monkeypatch, module):
    """Where an engine's Triton kernels of this module can run, as the judges of ours."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setattr(module, "exp", lambda x: module.tl.exp(x))  # The interpreter misses an alias
        return "cpu"
    return "cuda" if torch.cuda.is_available() else pytest.skip("needs a GPU, or TRITON_INTERPRET=1")


def assert_close_in_norm(ours, stock, bound=2**-6):
    for own, expected in zip(ours, stock, strict=True):
        assert (own.float() - expected.float()).norm() < bound * expected.float().norm()


def padded(values, size, fill=0):
    return torch.cat([values, values.new_full((size - len(values), *values.shape[1:]), fill)])
