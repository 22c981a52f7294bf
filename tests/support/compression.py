"""Checkpoints written by compressed-tensors itself. A test that asks for one is skipped without it."""

import json

import pytest


def preset(name):
    return pytest.importorskip("compressed_tensors.quantization.quant_scheme").PRESET_SCHEMES[name]


def compress(model, folder, ignore, **scheme):
    """The config and the tensors that it saves. The model is left with the weights that it restores."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config = QuantizationConfig(config_groups={"group_0": {"targets": ["Linear"], **scheme}}, ignore=ignore)
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            _calibrate(layer)

    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    return json.loads((folder / "config.json").read_text())["quantization_config"], tensors


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args, global_scale = layer.weight.detach(), layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(dim=2), groups.amax(dim=2), args, global_scale)
    layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
