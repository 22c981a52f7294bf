"""Checkpoints for the serving engines to load, and what the tests of their linear layers share."""

import json
import shutil
from importlib import metadata
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from decodeops import formats
from decodeops.integrations._packed import PackedMethod
from decodeops.reference.codes import join_nibbles
from support.models import SIZES
from support.tensors import BF16, E4M3, F32, Random
from support.weights import dequantize

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
GROUP = 64  # SmolLM2's hidden size is no multiple of 128
_PROJECTIONS = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
_PROJECTIONS += [f"mlp.experts.0.{x}_proj" for x in ("gate", "up", "down")]
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
_GPTQ["modules_in_block_to_quantize"] = _PROJECTIONS


def _compressed(layout, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP} | weights
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }


CONFIGS = {
    "gptq": _GPTQ,
    "gptq-reordered": _GPTQ | {"desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "compressed": _compressed("pack-quantized"),
    "compressed-asymmetric": _compressed("pack-quantized", symmetric=False),
    "compressed-nvfp4": _compressed(
        "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
    ),
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
}
MXFP4 = _compressed("mxfp4-pack-quantized", type="float", group_size=32, scale_dtype="torch.uint8")
EIGHT_BITS = _GPTQ | {"bits": 8}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_ROWS = _compressed("float-quantized", num_bits=8, type="float", strategy="channel", group_size=None)
_FP8_ROWS["config_groups"]["group_0"]["input_activations"] = {
    "num_bits": 8, "type": "float", "strategy": "token", "dynamic": True, "symmetric": True,
}  # fmt: skip
FP8_CONFIGS = {
    "fp8-blocks": _FP8 | {"weight_block_size": [128, 128]},
    "fp8-tensor": _FP8,
    "fp8-rows": _FP8_ROWS,
    "fp8-static": _FP8 | {"activation_scheme": "static"},
}
ALL_CONFIGS = CONFIGS | FP8_CONFIGS
MIXED = "modelopt-mixed"  # For whole models: attention in FP8, and the rest in NVFP4
FP8_LIMITS = dict.fromkeys(FP8_CONFIGS, 256) | {"fp8-blocks": 64}
X_SCHEMES = {"fp8-blocks": "group", "fp8-tensor": "row", "fp8-rows": "row", "fp8-static": "tensor"}


def require_plugin(engine):
    """The engine's major and minor version. Skips unless it is there and can find the plugin."""
    try:
        version = metadata.version(engine)
    except metadata.PackageNotFoundError:
        pytest.skip(f"{engine} is not installed", allow_module_level=True)
    group = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}[engine]
    if not metadata.entry_points(group=group, name="decodeops"):
        pytest.skip("decodeops is not installed, so it has no entry points", allow_module_level=True)
    return tuple(map(int, version.split(".")[:2]))


def _words(nibbles):
    return join_nibbles(nibbles.to(torch.uint8).contiguous()).view(torch.int32)


def _store_fp8(kind, weight):
    """Scales are powers of two, so the values are bf16 ones."""
    block = {"fp8-blocks": (128, 128), "fp8-rows": (1, weight.shape[1]), "fp8-tensor": weight.shape}[kind]
    largest = F.max_pool2d(weight.float().abs()[None], block, ceil_mode=True)[0]
    scales = (largest / torch.finfo(E4M3).max).log2().ceil().exp2()
    spread = scales.kron(torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(E4M3)
    if kind == "fp8-tensor":  # vLLM moves a fused layer to its largest scale, which would round small codes
        codes = codes.float().trunc().to(E4M3)
    name = "weight_scale_inv" if kind == "fp8-blocks" else "weight_scale"
    return {"weight": codes, name: scales[0] if kind == "fp8-tensor" else scales}, codes.float() * spread


def store(kind, weight):
    """A matrix's tensors as a checkpoint of this kind has them, and the fp32 matrix that they stand for."""
    if kind is None:
        return {"weight": weight}, weight.float()
    if kind == "fp8-static":
        tensors, values = _store_fp8("fp8-tensor", weight)
        return tensors | {"input_scale": torch.tensor([1 / 16])}, values
    if kind in FP8_CONFIGS:
        return _store_fp8(kind, weight)
    if kind == "mxfp4":
        blocks = weight.float().unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(dim=-1, keepdim=True) / 6).log2().ceil()
        codes = formats.pack_fp4((blocks / exponents.exp2()).flatten(-2))
        values = formats.unpack_fp4(codes).float().view(blocks.shape) * exponents.exp2()
        return {"weight_packed": codes, "weight_scale": (exponents[..., 0] + 127).byte()}, values.flatten(-2)
    if kind in ("compressed-nvfp4", "modelopt"):
        codes, scales, alpha = packed = formats.quantize_nvfp4(weight)
        if kind == "modelopt":
            tensors = {"weight": codes, "weight_scale_2": alpha[0], "input_scale": torch.tensor(1.0)}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": 1 / alpha}
        return tensors | {"weight_scale": scales}, dequantize(packed)

    inputs = weight.shape[1]
    order = Random("order").permutation(inputs) if kind == "gptq-reordered" else torch.arange(inputs)
    packed = formats.quantize_int4(weight[:, order], GROUP, kind not in ("awq", "compressed-asymmetric"))
    position = order.argsort()
    codes, scales = (formats.unpack_int4(packed.weight) + 8)[:, position], packed.scales
    zeros = torch.full_like(scales, 8) if packed.zeros is None else packed.zeros + 8
    if kind.startswith("gptq"):
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T}
        tensors["g_idx"] = (position // GROUP).int()
    elif kind == "awq":
        rows = torch.arange(len(codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": _words(codes[rows].T), "qzeros": _words(zeros[rows].T), "scales": scales.T}
    else:
        tensors = {"weight_packed": _words(codes), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        if packed.zeros is not None:
            tensors["weight_zero_point"] = _words(zeros.T).T
    return {key: tensor.contiguous() for key, tensor in tensors.items()}, dequantize(packed)[:, position]


def write_config(folder, quantization=None):
    """A small Llama's, with no weights."""
    config = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_model(kind, source, folder, dequantized):
    """A copy of a one-file checkpoint in 4 or 8 bits, or with the values that those have, in bf16."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, algorithms = load_file(source / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        own = ("fp8-static" if "self_attn" in key else "modelopt") if kind == MIXED else kind
        algorithms[key.removesuffix(".weight")] = {"quant_algo": "NVFP4" if own == "modelopt" else "FP8"}
        stored, values = store(own, tensors.pop(key))
        stored = {"weight": values.to(BF16).contiguous()} if dequantized else stored
        tensors |= {key.removesuffix("weight") + name: tensor for name, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if not dequantized:
        mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
        config = json.loads((source / "config.json").read_text())
        if kind == MIXED:  # Where SGLang looks
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
        config["quantization_config"] = mixed if kind == MIXED else ALL_CONFIGS[kind]
        (folder / "config.json").write_text(json.dumps(config))
    return folder


class Projection(NamedTuple):
    class_name: str
    sizes: tuple  # The constructor's first arguments
    parts: dict  # The outputs of each matrix in the checkpoint, by the engines' id for it


INPUTS, RANKS = 256, 2
PROJECTIONS = {
    "self_attn.qkv_proj": Projection("QKVParallelLinear", (INPUTS, 64, 8, 4), {"q": 512, "k": 256, "v": 256}),
    "mlp.gate_up_proj": Projection("MergedColumnParallelLinear", (INPUTS, [256, 256]), {0: 256, 1: 256}),
    "mlp.down_proj": Projection("RowParallelLinear", (INPUTS, 128), {None: 128}),
}


def make_layer(linear_module, quant_config, name):
    class_name, sizes, _ = PROJECTIONS[name]
    layer = getattr(linear_module, class_name)(
        *sizes, bias=True, params_dtype=BF16, quant_config=quant_config, prefix=f"model.layers.0.{name}"
    )
    layer.reduce_results = False  # There is no other rank
    return layer


def load_shard(layer, kind, name, rank, seed=0):
    """Loads a layer as the engine's models do. Returns this rank's share of the weight and of the bias."""
    weights, biases = [], []
    for index, (shard_id, outputs) in enumerate(PROJECTIONS[name].parts.items()):
        random = Random((name, shard_id, seed))
        tensors, weight = store(
            kind, random.normal((outputs, INPUTS), BF16) * 3**index
        )  # Unlike global scales
        bias = random.normal((outputs,), BF16)
        if not hasattr(layer, "g_idx"):  # vLLM 0.36 has dropped it
            tensors.pop("g_idx", None)
        for key, tensor in (tensors | {"bias": bias}).items():
            parameter = getattr(layer, key)
            parameter.weight_loader(parameter, tensor, *([] if shard_id is None else [shard_id]))
        is_row_parallel = shard_id is None
        weights.append(weight.chunk(RANKS, dim=int(is_row_parallel))[rank])
        biases.append(bias * (rank == 0) if is_row_parallel else bias.chunk(RANKS)[rank])
    return torch.cat(weights), torch.cat(biases)


def assert_takes_over(layer, weight, bias):
    layer.quant_method.process_weights_after_loading(layer)
    assert isinstance(layer.quant_method, PackedMethod) and not list(layer.buffers())  # Sleep copies buffers
    assert {name.partition("_")[0] for name, x in layer.named_parameters() if x.numel()} == {"bias", "packed"}
    assert_computes(layer, weight, bias)


def assert_computes(layer, weight, bias):
    x = Random("x").normal((3, weight.shape[1]), BF16)
    out = layer(x.to(layer.bias.device))[0].cpu()
    torch.testing.assert_close(out.to(F32), x.to(F32) @ weight.T + bias, rtol=2**-8, atol=1e-3)


def assert_shares_fp8(layer, kind, weight, bias):
    stock_rows = []
    layer.quant_method.apply = lambda layer, x, bias: stock_rows.append(len(x))
    layer.quant_method.process_weights_after_loading(layer)
    limit = FP8_LIMITS[kind]
    for rows in (1, limit):
        x = Random("x").normal((rows, weight.shape[1]), BF16)
        torch.testing.assert_close(layer(x)[0].to(F32), x.to(F32) @ weight.T + bias, rtol=2**-8, atol=1e-3)
    layer(x.new_zeros(limit + 1, weight.shape[1]))
    assert stock_rows == [limit + 1]
    assert layer.quant_method.apply.quantize_x == X_SCHEMES[kind]


EXPERTS, TOP_K, EXPERT_SIZE = 4, 2, 256


def load_experts(layer, kind, gated=True, seed=0):
    """Loads every expert as the engines' models do. Returns any gate, up and down in fp32, unsharded."""
    matrices = []
    for shard_id, stack in [("w1", "w13"), *[("w3", "w13")] * gated, ("w2", "w2")]:
        shape = (INPUTS, EXPERT_SIZE) if stack == "w2" else (EXPERT_SIZE, INPUTS)
        for expert in range(EXPERTS):
            tensors, weight = store(kind, Random((shard_id, expert, seed)).normal(shape, BF16) / 16)
            matrices.append(weight)
            for key, tensor in tensors.items():
                if key == "g_idx" and not hasattr(layer, f"{stack}_{key}"):  # vLLM 0.36 has dropped it
                    continue
                parameter = getattr(layer, f"{stack}_{key}")
                parameter.weight_loader(parameter, tensor, f"experts.{stack}_{key}", shard_id, expert)
    return [torch.stack(matrices[i : i + EXPERTS]) for i in range(0, len(matrices), EXPERTS)]


def routed_tokens(tokens):
    """x, and each token's routing weights and experts."""
    random = Random("routed")
    weights, ids = random.normal((tokens, EXPERTS)).softmax(dim=1).topk(TOP_K)
    return random.normal((tokens, INPUTS), BF16), weights, ids.int()


def assert_adds_biases(layer, run, biases):
    """With weights of zeros in the first projection, a rank's result comes from its two biases."""
    layer.w13_weight.data.zero_()
    first, second = (bias.data.copy_(Random(bias.shape).normal(bias.shape)).float() for bias in biases)
    x, weights, ids = routed_tokens(3)
    gate, up = first[ids].chunk(2, dim=-1)
    products = (layer.w2_weight[ids].float() @ (F.silu(gate) * up)[..., None])[..., 0] + second[ids]
    expected = (weights[..., None] * products).sum(dim=1)
    assert ((run(x, weights, ids) - expected).norm(dim=1) < 2**-7 * expected.norm(dim=1)).all()


def assert_passes_static_scales(layer, run, monkeypatch):
    """Only a GPU's kernels round x, so this looks at what the two products are given."""
    from decodeops.linear import experts

    calls, product = [], experts.expert_product
    monkeypatch.setattr(
        experts, "expert_product", lambda *args, **options: calls.append(options) or product(*args, **options)
    )
    layer.w2_input_scale.data.mul_(2)
    run(*routed_tokens(9))
    assert [(x["quantize_x"], float(x["x_scales"])) for x in calls] == [("tensor", 1 / 16), ("tensor", 1 / 8)]


def assert_ranks_sum_to_the_experts(outputs, matrices, x, weights, ids, activation=F.silu):
    *firsts, down = (matrix[ids] for matrix in matrices)
    gate, *up = (matrix @ x.to(F32)[:, None, :, None] for matrix in firsts)
    hidden = activation(gate) * (up[0] if up else 1)
    expected = (weights[..., None] * (down @ hidden)[..., 0]).sum(dim=1)
    error = sum(out.to("cpu", F32) for out in outputs) - expected
    assert (error.norm(dim=1) < 2**-7 * expected.norm(dim=1)).all()
