"""`from_checkpoint` gives the matrices that the producers' own libraries pack and dequantise.

compressed-tensors comes with the test extra. Tests of gptqmodel, autoawq and nvidia-modelopt run if they are
installed.
"""

import json

import pytest
import torch
from torch import nn

from decodeops import formats
from support.compression import compress, preset
from support.tensors import BF16, E4M3, F16, F32, Random, assert_same_bits
from support.weights import dequantize


def linear_with(weight):
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def as_saved(config):
    return json.loads(json.dumps(config))


def assert_product_matches(backend, packed, matrix):
    op = backend.gemv_int4 if isinstance(packed, formats.Int4Weight) else backend.fp4_gemv
    x = Random().normal((3, matrix.shape[1]))
    expected = x @ matrix.float().T
    assert (op(x=x, **packed._asdict()) - expected).norm() <= 2 * max(
        torch.finfo(matrix.dtype).eps, 1e-6
    ) * expected.norm()


def compress_layer(weight, folder, **scheme):
    """What compressed-tensors saves for a layer "up" and an ignored "head", and the matrix it restores."""
    model = nn.ModuleDict({"up": linear_with(weight), "head": linear_with(weight.clone())})
    return *compress(model, folder, ignore=["head"], **scheme), model.up.weight


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [32, 128, None])
def test_compressed_tensors_w4a16(backend, tmp_path, dtype, symmetric, group_size):
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": 4, "symmetric": symmetric, "strategy": strategy, "group_size": group_size}
    config, tensors, matrix = compress_layer(Random().normal((20, 256), dtype), tmp_path, weights=weights)
    packed = formats.from_checkpoint(config, tensors, "up")
    assert (packed.zeros is None) == symmetric
    assert torch.equal(backend.dequantize_int4(**packed._asdict()), matrix)
    assert_product_matches(backend, packed, matrix)
    assert formats.from_checkpoint(config, tensors, "head") is None


@pytest.mark.parametrize("name", ["NVFP4A16", "NVFP4", "MXFP4A16", "MXFP4"])
def test_compressed_tensors_fp4(backend, tmp_path, name):
    config, tensors, matrix = compress_layer(Random().normal((20, 96), BF16), tmp_path, **preset(name))
    packed = formats.from_checkpoint(config, tensors, "up")
    # It restores in bf16, whose rounding is far finer than the step between two codes.
    restored = backend.dequantize_fp4(**packed._asdict(), out_dtype=F32)
    torch.testing.assert_close(restored, matrix.float(), rtol=torch.finfo(BF16).eps, atol=0)
    assert_product_matches(backend, packed, matrix)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("W8A16", "num_bits=8"), ("W4A8", "input_activations|int-quantized")],
)
def test_other_compressed_tensors_schemes_are_refused(tmp_path, name, reason):
    config, tensors, _ = compress_layer(Random().normal((20, 256), BF16), tmp_path, **preset(name))
    with pytest.raises(formats.UnsupportedScheme, match=reason):
        formats.from_checkpoint(config, tensors, "up")


def on_a_grid(random, g_idx, symmetric, outputs=64):
    """An fp16 matrix that has every code, and its scales and zeros [N, groups], which take every value."""
    shape = (outputs, int(g_idx.max()) + 1)
    scales = random.uniform(shape, 0.01, 0.02, F16)
    zeros = torch.full(shape, 8) if symmetric else random.integers(shape, 0, 16)
    codes = random.integers((outputs, len(g_idx)), 0, 16)
    return (codes - zeros[:, g_idx]) * scales[:, g_idx], scales, zeros


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("group_size", "desc_act"), [(32, False), (128, False), (-1, False), (32, True), (128, True)]
)
def test_gptqmodel(backend, version, symmetric, group_size, desc_act):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    random, inputs = Random(), 320  # The last group of 128 is short
    g_idx = (random.permutation(inputs) if desc_act else torch.arange(inputs)) // (
        inputs if group_size == -1 else group_size
    )
    weight, scales, zeros = on_a_grid(random, g_idx, symmetric)
    settings = {"bits": 4, "group_size": group_size, "sym": symmetric, "desc_act": desc_act}
    config = gptqmodel.QuantizeConfig(**settings, format=version, offload_to_disk=False)
    module = TorchLinear(**settings, in_features=inputs, out_features=len(weight))
    module.pack_original(linear_with(weight), scales.float(), zeros, g_idx.int())
    matrix = module.dequantize_weight().T
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(module, config)

    packed = formats.from_checkpoint(as_saved(config.to_dict()), module.state_dict())
    assert (packed.zeros is None, packed.x_perm is not None) == (symmetric, desc_act)
    assert torch.equal(matrix, weight)
    assert torch.equal(backend.dequantize_int4(**packed._asdict()), matrix)
    assert_product_matches(backend, packed, matrix)


@pytest.mark.parametrize("group_size", [32, 128])
def test_autoawq(backend, group_size):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    from awq.models._config import AwqConfig
    from awq.utils.packing_utils import dequantize_gemm

    weight, scales, zeros = on_a_grid(Random(), torch.arange(256) // group_size, symmetric=False)
    module = gemm.WQLinear_GEMM.from_linear(
        linear_with(weight), 4, group_size, scales=scales.T, zeros=zeros.T
    )
    tensors = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
    matrix = dequantize_gemm(**tensors, bits=4, group_size=group_size).T

    packed = formats.from_checkpoint(
        as_saved(AwqConfig(q_group_size=group_size).to_transformers_dict()), tensors
    )
    assert torch.equal(matrix, weight)
    assert torch.equal(backend.dequantize_int4(**packed._asdict()), matrix)
    assert_product_matches(backend, packed, matrix)


def test_modelopt(backend):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    weight = Random().normal((20, 96))
    codes, scales, global_scale = qtensor.NVFP4QTensor.quantize(weight, 16)
    matrix = codes.dequantize(F32, scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    own_file = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    for config in (own_file, convert_hf_quant_config_format(own_file)):
        packed = formats.from_checkpoint(config, tensors)
        # It multiplies the two scales first, and so rounds once more.
        restored = backend.dequantize_fp4(**packed._asdict(), out_dtype=F32)
        torch.testing.assert_close(restored, matrix, rtol=2 * torch.finfo(F32).eps, atol=0)
        assert_product_matches(backend, packed, matrix)
    assert torch.equal(dequantize(formats.quantize_nvfp4(weight)), restored)


def test_modelopts_swizzle():
    nvfp4 = pytest.importorskip("modelopt.torch.quantization.qtensor.nvfp4_tensor")
    scales = Random().integers((130, 18), 0, 0x7F, torch.uint8)
    swizzled = formats.swizzle_scales(scales).flatten()
    assert_same_bits(
        nvfp4.cutlass_fp4_scale_to_modelopt_fp4_scale(swizzled, (130, 18 * 16)), scales.view(E4M3)
    )
