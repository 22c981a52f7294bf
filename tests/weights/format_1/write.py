"""Wrote the files beside it, under release 0.1.0. They stand for users' files, so they are never rewritten.

Each holds a state dict, with an input and its result as `example.x` and `example.y`.
"""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from decodeops import formats, models
from decodeops.linear import Fp4Linear, Int4Linear, quantize_linears
from decodeops.models import layout

INPUTS, OUTPUTS = 192, 8  # Groups of 128 then leave a short one, which the shapes do not tell
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def linear(dtype, bias=True):
    return nn.Linear(INPUTS, OUTPUTS, bias, dtype=dtype)


def reordered():
    packed = formats.quantize_int4(linear(F16).weight, 32, symmetric=False)
    return Int4Linear.from_packed(packed._replace(x_perm=torch.randperm(INPUTS)), linear(F16).bias)


def fused():
    parts = [formats.quantize_nvfp4(size * linear(F16).weight[:4]) for size in (1, 30)]
    return Fp4Linear.from_packed(formats.fuse(parts))


def quantised_model(device="cpu"):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(INPUTS, 32), nn.LayerNorm(32), nn.Linear(32, OUTPUTS, bias=False))
    quantize_linears(model, symmetric=False, group_size=64)
    return model


def block(quantize, has_experts):
    """A block's layers exist only once it has weights, so a blank one has other random ones."""
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "layers": 1, "head_size": 16}
    mixture = models.Mixture(experts=2, top_k=2, intermediate_size=32) if has_experts else None
    config = models.ModelConfig(**sizes, heads=2, kv_heads=1, qkv_bias=True, qk_norm=True, mixture=mixture)
    made = models.DecoderBlock(config, max_length=4)
    shapes = layout.block_shapes(config)
    made.load_weights({name: torch.randn(shape) / 4 for name, shape in shapes.items()}, quantize=quantize)
    return made


blank_int4, blank_fp4 = partial(Int4Linear, INPUTS, OUTPUTS), partial(Fp4Linear, INPUTS, OUTPUTS)
# How each module was made, how to make a blank one, and the dtype of its input.
MODULES = {
    "int4": (lambda: Int4Linear.from_linear(linear(BF16)), partial(blank_int4, dtype=BF16), BF16),
    "int4-rows": (
        lambda: Int4Linear.from_linear(linear(F32, bias=False), group_size=None, search=True),
        partial(blank_int4, bias=False, group_size=None),
        F32,
    ),
    "int4-zeros": (
        lambda: Int4Linear.from_linear(linear(F16), group_size=64, symmetric=False),
        partial(blank_int4, group_size=64, symmetric=False, dtype=F16),
        F16,
    ),
    "int4-reordered": (
        reordered,
        partial(blank_int4, group_size=32, symmetric=False, activation_order=True, dtype=F16),
        F16,
    ),
    "nvfp4": (lambda: Fp4Linear.from_linear(linear(BF16)), partial(blank_fp4, dtype=BF16), BF16),
    "nvfp4-fused": (fused, partial(blank_fp4, bias=False), F16),
    "model": (quantised_model, partial(quantised_model, "meta"), F32),
    "block": (*[partial(block, None, False)] * 2, BF16),
    "block-int4-experts": (*[partial(block, "int4", True)] * 2, BF16),
    "block-nvfp4-experts": (*[partial(block, "nvfp4", True)] * 2, BF16),
}

if __name__ == "__main__":
    from safetensors.torch import save_file

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, (make, _, dtype) in MODULES.items():
        module, x = make(), torch.randn(1, 3, 32 if name.startswith("block") else INPUTS).to(dtype)
        tensors = module.state_dict() | {"example.x": x, "example.y": module(x)}
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"))
