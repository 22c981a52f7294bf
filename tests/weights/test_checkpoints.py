"""`from_checkpoint` and `fuse`, on tensors whose bits are written out here. See also test_producers.py."""

from functools import partial

import pytest
import torch

import decodeops
from decodeops import formats
from support.tensors import BF16, E4M3, F16, Random, assert_same_bits, embedded
from support.weights import dequantize

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "sym": True, "packing_format": "auto_round:auto_gptq"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def words(shape, value):
    return torch.full(shape, value).to(torch.int32)


def gptq_layer(inputs=64, code=0x88888888, zero=0x77777777):
    groups = -(-inputs // 32)
    return {
        "qweight": words((inputs // 8, 8), code),
        "qzeros": words((groups, 1), zero),
        "scales": torch.ones(groups, 8, dtype=F16),
    }


def modelopt_layer():
    return {
        "weight": torch.full((8, 32), 0xF1, dtype=torch.uint8),
        "weight_scale": torch.full((8, 4), 2.0).to(E4M3),
        "weight_scale_2": torch.tensor(0.25),
    }


def group(layout="pack-quantized", targets=("Linear",), activations=None, **changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | changes
    return {"format": layout, "targets": list(targets), "weights": weights, "input_activations": activations}


def compressed(*groups, **settings):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), **settings}


@pytest.mark.parametrize(("version", "stored"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_gptq_codes_at_their_zero_point_give_zero(backend, version, stored):
    packed = formats.from_checkpoint(GPTQ | {"checkpoint_format": version}, gptq_layer(zero=stored))
    assert packed.zeros is None
    assert backend.gemv_int4(x=torch.ones(64), **packed._asdict()).eq(0).all()


SYMMETRIC = {
    "plain": GPTQ | {"sym": True},
    "version-2": GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"},
    "other-overrides": GPTQ | {"sym": True, "dynamic": {"-:head": {}, "+:mlp.down": {"sym": False}}},
    "own-override": GPTQ | {"sym": False, "dynamic": {"+:mlp.up": {"sym": True}}},
    "engines-name": GPTQ | {"sym": True, "quant_method": "gptq_marlin"},
    "auto-round": AUTO_ROUND,
    "auto-round-as-inc": AUTO_ROUND | {"quant_method": "inc"},
}


@pytest.mark.parametrize("config", SYMMETRIC.values(), ids=SYMMETRIC)
@pytest.mark.parametrize("stored", [0x88888888, 0x77777777, 0])
def test_a_symmetric_gptq_layers_zero_point_is_8_whatever_is_stored(config, stored):
    packed = formats.from_checkpoint(config, gptq_layer(128, zero=stored), "mlp.up")
    assert decodeops.gemv_int4(x=torch.ones(128), **packed._asdict()).tolist() == [0] * 8


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"sym": False},
        GPTQ | {"sym": True, "dynamic": {"+:mlp.up": {"sym": False}}},
        AUTO_ROUND | {"extra_config": {"mlp.up": {"sym": False}}},
        AUTO_ROUND | {"extra_config": {"mlp": {"bits": 8}, ".*up": {"sym": False}}},
    ],
    ids=["plain", "override", "auto-round-name", "auto-round-pattern"],
)
def test_an_asymmetric_gptq_layers_zero_points_count(config):
    packed = formats.from_checkpoint(config, gptq_layer(128, zero=0x88888888), "mlp.up")
    assert decodeops.gemv_int4(x=torch.ones(128), **packed._asdict()).tolist() == [-128] * 8


def test_auto_round_may_hold_awqs_tensors():
    assert formats.read_scheme(AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}) == formats.read_scheme(
        AWQ
    )


@pytest.mark.parametrize("inputs", [192, 288])
def test_a_short_last_group_is_right_without_group_size(inputs):
    scales = torch.tensor([1, 10, 100], dtype=F16)[: -(-inputs // 128), None].repeat(1, 8)
    layer = {"qweight": words((inputs // 8, 8), 0x99999999), "scales": scales}
    packed = formats.from_checkpoint(GPTQ | {"group_size": 128, "sym": True}, layer)
    expected = scales.T.repeat_interleave(128, dim=1)[:, :inputs]
    assert torch.equal(decodeops.dequantize_int4(packed.weight, packed.scales), expected)
    assert torch.equal(dequantize(packed, F16), expected)


def pack_quantized_layer():
    return {"weight_packed": words((8, 8), 0x99999999), "weight_scale": torch.ones(8, 2)}


@pytest.mark.parametrize(
    ("config", "layer", "key", "tensor"),
    [
        (GPTQ, gptq_layer(), "lora_A.weight", torch.ones(4, 64)),
        (GPTQ, gptq_layer(), "input_scale", torch.ones(64)),
        (GPTQ, {"weight": torch.ones(8, 64)}, "pre_quant_scale", torch.ones(64)),
        (GPTQ, {"weight": torch.ones(8, 64)}, "qweight", gptq_layer()["qweight"]),
        (compressed(group()), pack_quantized_layer(), "weight_zero_point", words((1, 2), 0x12345678)),
        (compressed(group()), pack_quantized_layer(), "weight_global_scale", torch.tensor(2.0)),
        (MODELOPT, modelopt_layer(), "svdquant_lora_a", torch.ones(4, 64)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_the_format_does_not_explain_is_refused_by_name(config, layer, key, tensor):
    tensors = {f"mlp.up.{name}": each for name, each in (layer | {key: tensor}).items()}
    with pytest.raises(formats.UnsupportedScheme, match=f"^mlp.up.{key} is not supported"):
        formats.from_checkpoint(config, tensors, "mlp.up")


@pytest.mark.parametrize(
    "blank",
    [
        {"weight_zero_point": torch.zeros(8, 2, dtype=torch.int8)},
        {"weight_zero_point": words((1, 2), 0x88888888)},
        {"weight_g_idx": words((64,), -1)},
        {"input_scale": torch.tensor(3.0), "k_scale": torch.tensor(0.1), "bias": torch.ones(8)},
    ],
    ids=["unpacked-zeros", "packed-zeros", "g_idx", "spare"],
)
def test_tensors_that_say_nothing_of_the_weight_are_passed_over(blank):
    assert (
        dequantize(formats.from_checkpoint(compressed(group()), pack_quantized_layer() | blank)).eq(1).all()
    )


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour():
    stored = 0x76543210 - 0x11111111
    packed = formats.from_checkpoint(GPTQ, gptq_layer(code=0, zero=stored))
    assert dequantize(packed)[:, 0].tolist() == [0, -1, -2, -3, -4, -5, -6, -7]


def test_awq_interleaves_its_outputs(backend):
    layer = {"qweight": words((32, 1), 0x75316420), "qzeros": words((1, 1), 0x10), "scales": torch.ones(1, 8)}
    matrix = backend.dequantize_int4(**formats.from_checkpoint(AWQ, layer)._asdict())
    assert matrix.T.tolist() == [[0, 1, 2 - 1, 3, 4, 5, 6, 7]] * 32


def test_compressed_tensors_with_activation_order():
    """Its current releases no longer write this, but checkpoints hold it."""
    scales, g_idx = torch.tensor([[1.0, 100.0]]), (Random().permutation(64) // 32).int()
    layer = {"weight_packed": words((1, 8), 0xFEDCBA98), "weight_scale": scales, "weight_g_idx": g_idx}
    packed = formats.from_checkpoint(compressed(group(actorder="group")), layer)
    assert torch.equal(dequantize(packed), torch.arange(64) % 8 * scales[:, g_idx])


def test_global_scales_multiply_or_divide():
    layer = modelopt_layer()
    assert dequantize(formats.from_checkpoint(MODELOPT, layer))[0, :2].tolist() == [0.25, -3]
    layer["weight_packed"], layer["weight_global_scale"] = layer.pop("weight"), layer.pop("weight_scale_2")
    config = compressed(group("nvfp4-pack-quantized", type="float", group_size=16))
    assert dequantize(formats.from_checkpoint(config, layer))[0, :2].tolist() == [4, -48]


def test_tensors_need_not_be_aligned(backend):
    layer = {key: embedded(tensor, aligned=False) for key, tensor in modelopt_layer().items()}
    out = backend.fp4_gemv(x=torch.ones(64), **formats.from_checkpoint(MODELOPT, layer)._asdict())
    assert out.tolist() == [32 * (0.25 - 3)] * 8


def test_tensors_go_by_their_full_names_or_their_own():
    layer = gptq_layer(code=0x12345678)
    model = {f"mlp.up.{key}": tensor for key, tensor in layer.items()} | {"head.weight": torch.ones(8, 64)}
    assert_same_bits(
        formats.from_checkpoint(GPTQ, model, "mlp.up"), formats.from_checkpoint(GPTQ, layer, "mlp.up")
    )
    assert formats.from_checkpoint(GPTQ, model, "head") is None
    with pytest.raises(ValueError, match=r"mlp\.down\.qweight must be among the tensors"):
        formats.from_checkpoint(GPTQ, model, "mlp.down")


def test_the_producers_own_files_serve_as_configs():
    assert formats.read_scheme({"bits": 4, "group_size": -1, "desc_act": True})[:2] == ("gptq", None)
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    assert formats.read_scheme(config).layout == "modelopt"


def test_autoawqs_own_file_serves_as_a_config():
    config = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    assert formats.read_scheme(config) == formats.read_scheme(AWQ)
    for name, change in {"bits=3": {"w_bit": 3}, "version='GEMV'": {"version": "GEMV"}}.items():
        with pytest.raises(formats.UnsupportedScheme, match=name):
            formats.read_scheme(config | change)


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"dynamic": {r"+:.*\.up": {"group_size": 64}, r"-:head": {}, r".*\.": {"bits": 8}}},
        compressed(group(num_bits=8), group(targets=["re:.*up"], group_size=64)),
        compressed(group(targets=["re:mlp"], num_bits=8), group(targets=["mlp.up"], group_size=64)),
        MODELOPT
        | {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"mlp.up": {"quant_algo": "NVFP4"}, "mlp.down": {"quant_algo": "FP8"}},
        },
    ],
    ids=["gptq", "pattern-over-class", "name-over-pattern", "modelopt"],
)
def test_each_layer_has_its_own_scheme(config):
    assert formats.read_scheme(config, "mlp.up").group_size == (16 if "quant_algo" in config else 64)
    with pytest.raises(formats.UnsupportedScheme, match="8"):
        formats.read_scheme(config, "mlp.down")
    with pytest.raises(ValueError, match="layer must be"):
        formats.read_scheme(config)


UNSUPPORTED = {
    "quant_method='bitsandbytes'": {"quant_method": "bitsandbytes"},
    "bits=3": GPTQ | {"bits": 3},
    "group_size=16": GPTQ | {"group_size": 16},
    "checkpoint_format='marlin'": GPTQ | {"checkpoint_format": "marlin"},
    "is_marlin_format": GPTQ | {"is_marlin_format": True},
    "pack_dtype='int16'": GPTQ | {"pack_dtype": "int16"},
    "rotation='hadamard'": GPTQ | {"rotation": "hadamard"},
    "adapter": GPTQ | {"adapter": {"name": "lora"}},
    "sym='true'": GPTQ | {"sym": "true"},
    "data_type='mx_fp'": AUTO_ROUND | {"data_type": "mx_fp"},
    "act_bits=8": AUTO_ROUND | {"act_bits": 8},
    "packing_format='auto_round'": AUTO_ROUND | {"sym": False, "packing_format": "auto_round"},
    "version='gemv'": AWQ | {"version": "gemv"},
    "backend='llm-awq'": AWQ | {"backend": "llm-awq"},
    "format='mxfp8-quantized'": compressed(group("mxfp8-quantized")),
    "format='marlin-24'": compressed(group(None), format="marlin-24"),
    "num_bits=8": compressed(group(num_bits=8)),
    "strategy='block'": compressed(group(strategy="block")),
    "input_activations": compressed(group(activations={"num_bits": 8})),
    "transform_config": compressed(group(), transform_config={"config_groups": {"u": {}}}),
    "sparse-24-bitmask": compressed(group(), sparsity_config={"format": "sparse-24-bitmask"}),
    "weights.group_size=32": compressed(group("nvfp4-pack-quantized", type="float")),
    "weights.symmetric='false'": compressed(group(symmetric="false")),
    "quant_algo='NVFP4_AWQ'": MODELOPT | {"quant_algo": "NVFP4_AWQ"},
    "ModelOpt with group_size=32": MODELOPT | {"group_size": 32},
}


@pytest.mark.parametrize(("name", "config"), UNSUPPORTED.items(), ids=UNSUPPORTED)
def test_an_unsupported_scheme_is_refused_by_name(name, config):
    with pytest.raises(formats.UnsupportedScheme, match=name):
        formats.from_checkpoint(config, gptq_layer())


@pytest.mark.parametrize(
    ("name", "config", "layer"),
    [
        ("40 inputs", GPTQ, gptq_layer(inputs=40)),
        (
            "61 inputs",
            compressed(group()),
            {"weight_packed": words((1, 8), 0), "weight_shape": torch.tensor([1, 61])},
        ),
        ("unequal sizes", GPTQ, gptq_layer() | {"g_idx": (torch.arange(64) % 3 == 0).int()}),
        ("pre_quant_scale", MODELOPT, modelopt_layer() | {"pre_quant_scale": torch.ones(64)}),
        ("MXFP8", MODELOPT | {"quant_algo": "MXFP8"}, {"weight": torch.ones(8, 64).to(E4M3)}),
        (
            "32, 32",
            {"quant_method": "fp8", "weight_block_size": [32, 32]},
            {"weight": torch.ones(8, 64).to(E4M3)},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_layer_is_refused_by_name(name, config, layer):
    with pytest.raises(formats.UnsupportedScheme, match=name):
        formats.from_checkpoint(config, layer)


@pytest.mark.parametrize(
    ("name", "config", "layer"),
    [
        ("config", {"architectures": ["LlamaForCausalLM"]}, gptq_layer()),
        ("scales", GPTQ | {"group_size": 64}, gptq_layer()),
        ("scales", AWQ, gptq_layer(inputs=256)),
        ("g_idx", GPTQ | {"desc_act": True}, gptq_layer()),
        ("qzeros", GPTQ, gptq_layer() | {"qzeros": torch.zeros(2, 1)}),
        (
            "weight_zero_point",
            compressed(group(symmetric=False)),
            {"weight_packed": words((1, 8), 0), "weight_scale": torch.ones(1, 2)},
        ),
        ("weight_scale", MODELOPT, modelopt_layer() | {"weight_scale": torch.zeros(128, 4).to(E4M3)}),
        ("weight_scale_2", MODELOPT, modelopt_layer() | {"weight_scale_2": torch.ones(3)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_fit_the_config_are_refused(name, config, layer):
    with pytest.raises(ValueError, match=rf"^{name} must be .+, got ") as error:
        formats.from_checkpoint(config, layer)
    assert not isinstance(error.value, formats.UnsupportedScheme)


@pytest.mark.parametrize("stack", [(), (3,)], ids=["matrix", "stack"])
def test_fusing_nvfp4_keeps_each_global_scale(backend, stack):
    random = Random()
    parts = [
        formats.quantize_nvfp4(size * random.normal((*stack, n, 64)))
        for n, size in [(24, 1), (8, 0.003), (8, 70)]
    ]
    fused = formats.fuse([formats.fuse(parts[:2]), parts[2]])
    expected = torch.cat([dequantize(part) for part in parts], dim=-2)
    assert_same_bits(dequantize(fused), expected)
    assert torch.equal(
        backend.fp4_gemv(x=torch.eye(64).expand(*stack, -1, -1), **fused._asdict()), expected.mT
    )


def test_fusing_int4_mixes_symmetries_and_dtypes():
    random = Random()
    order = random.permutation(96).int()
    parts = [
        formats.quantize_int4(random.normal((n, 96), dtype), 64, symmetric)._replace(x_perm=order.clone())
        for n, dtype, symmetric in [(24, F16, True), (8, BF16, False)]
    ]
    assert_same_bits(dequantize(formats.fuse(parts)), torch.cat([dequantize(part) for part in parts]))
    assert formats.fuse(parts[:1] * 2).zeros is None


@pytest.mark.parametrize(
    ("quantize", "product"),
    [
        (partial(formats.quantize_int4, symmetric=False), decodeops.gemv_int4),
        (formats.quantize_nvfp4, decodeops.fp4_gemv),
    ],
)
def test_gated_parts_suit_a_gated_product(quantize, product):
    random = Random()
    gate, up = (quantize(size * random.normal((24, 128))) for size in (0.1, 3))
    x = random.normal((3, 128))
    expected = torch.nn.functional.silu(x @ dequantize(gate).T) * (x @ dequantize(up).T)
    out = product(x=x, gated=True, **formats.fuse([gate, up], gated=True)._asdict())
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="a gate and an up matrix"):
        formats.fuse([gate, up, up], gated=True)


def test_parts_that_cannot_share_a_gemv_are_refused():
    weight = torch.ones(8, 64)
    first = formats.quantize_int4(weight, 32)
    for reason, parts in {
        "all Int4Weight": [first, formats.quantize_nvfp4(weight)],
        r"got \[\]": [],
        "only in N": [first, formats.quantize_int4(weight[:, :32], 32)],
        "group_size": [first, formats.quantize_int4(weight, 64)],
        "x_perm": [first, first._replace(x_perm=torch.arange(64).flip(0))],
    }.items():
        with pytest.raises(ValueError, match=reason):
            formats.fuse(parts)


@pytest.mark.parametrize(
    "config",
    [
        None,
        GPTQ | {"dynamic": {"+:(": {}}},
        GPTQ | {"dynamic": ["mlp"]},
        MODELOPT | {"quantization": None},
        compressed(["Linear"]),
        compressed({}, {}),
    ],
)
def test_a_malformed_config_is_a_value_error(config):
    with pytest.raises(ValueError, match=r"config (must be a dict|is malformed)"):
        formats.read_scheme(config, "mlp.up_proj")


BLOCK_SCALES = torch.tensor([[1, 0.5], [4, 2]])
E8M0_SCALES = BLOCK_SCALES.to(torch.float8_e8m0fnu)
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BLOCKS_GROUP = {
    "weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
}


@pytest.mark.parametrize(
    ("config", "name", "scales"),
    [
        (FP8_BLOCKS, "weight_scale_inv", BLOCK_SCALES),
        (FP8_BLOCKS, "weight_scale_inv", BLOCK_SCALES.bfloat16()),
        (FP8_BLOCKS, "weight_scale_inv", E8M0_SCALES),
        (FP8_BLOCKS, "weight_scale_inv", E8M0_SCALES.view(torch.uint8)),
        (compressed(BLOCKS_GROUP) | {"format": "float-quantized"}, "weight_scale", BLOCK_SCALES),
        (MODELOPT | {"quant_algo": "FP8_PB_WO"}, "weight_scale", BLOCK_SCALES.view(2, 1, 2, 1)),
        (
            {"quant_method": "fbgemm_fp8"},
            "weight_scale",
            torch.tensor([[0.75], [3]]).repeat_interleave(128, 0),
        ),
    ],
    ids=["fp32", "bf16", "e8m0", "bytes", "compressed-tensors", "modelopt", "fbgemm"],
)
def test_fp8_scales_multiply_their_codes(config, name, scales):
    packed = formats.from_checkpoint(config, {"weight": torch.ones(256, 256).to(E4M3), name: scales})
    out = decodeops.scaled_gemv(x=torch.ones(256), **packed._asdict())
    assert out.tolist() == [192] * 128 + [768] * 128
