"""The parts of the vLLM and SGLang plugins that need neither engine."""

import sys

import pytest
import torch
from torch import nn

from decodeops.integrations import _shared_weights
from decodeops.integrations import vllm as vllm_plugin
from decodeops.integrations._layers import Engine
from decodeops.integrations._quantized import Takeover
from decodeops.integrations._shared_weights import share_fp8_linear
from decodeops.integrations._switch import is_switched_on
from support import engines
from support.tensors import BF16, E4M3, Random


class Fp8LinearMethod:
    def __init__(self, process):
        self.process_weights_after_loading = process

    def apply(self, layer, x, bias):
        """Zeros, which tell it from ours."""
        return torch.zeros(len(x[0] if isinstance(x, tuple) else x), len(layer.weight))


class StockConfig:
    """As an engine's, with a method that notes the layers that it repacks."""

    def __init__(self):
        self.packed_modules_mapping, self.repacked = {"gate_up_proj": ["gate_proj", "up_proj"]}, []

    def get_quant_method(self, layer, prefix):
        return Fp8LinearMethod(self.repacked.append)


class Linear(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.input_size, self.logical_widths = 128, [16]
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))


def finish_loading(config, layer, prefix="layers.0.gate_up_proj", deterministic=False):
    """Returns whether the engine's own method got the layer."""
    stock = StockConfig()
    engine = Engine(Linear, nn.ModuleList, None, None, None, lambda: deterministic, bool)
    layer.quant_method = Takeover(stock, config, engine)(layer, prefix)
    layer.quant_method.process_weights_after_loading(layer)
    return stock.repacked == [layer]


def assert_computes(layer, weight):
    x, bias = Random("x").normal((3, 128)), Random("bias").normal((16,))
    torch.testing.assert_close(
        layer.quant_method.apply(layer, x, bias), x @ weight.T + bias, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("kind", engines.CONFIGS)
def test_a_loaded_layer_is_converted(fallbacks, kind):
    tensors, weight = engines.store(kind, Random().normal((16, 128), BF16))
    layer = Linear({name: torch.atleast_1d(tensor) for name, tensor in tensors.items()})
    assert not finish_loading(engines.CONFIGS[kind], layer) and fallbacks() == []
    assert_computes(layer, weight)
    layer.quant_method.process_weights_after_loading(layer)  # As after an update of other layers
    assert_computes(layer, weight)


@pytest.mark.parametrize("dynamic", [None, {"-:lm_head": {}, "+:.*down_proj": {"sym": False}}], ids=bool)
@pytest.mark.parametrize("stored", [0, 0x88888888 - 2**32])
def test_symmetric_gptq_ignores_its_zero_points_as_marlin_does(stored, dynamic):
    tensors, weight = engines.store("gptq", Random().normal((16, 128), BF16))
    layer = Linear(tensors | {"qzeros": tensors["qzeros"].fill_(stored)})
    assert not finish_loading(engines.CONFIGS["gptq"] | {"dynamic": dynamic}, layer)
    assert_computes(layer, weight)


def test_each_part_of_a_fused_gptq_layer_has_its_own_overrides():
    tensors, weight = engines.store("gptq", Random().normal((16, 128), BF16))
    layer = Linear(tensors | {"qzeros": tensors["qzeros"].fill_(0x55555555)})
    layer.output_partition_sizes = [8, 8]
    assert not finish_loading(engines.CONFIGS["gptq"] | {"dynamic": {r".*\.up_proj": {"sym": False}}}, layer)
    weight[8:] += 2 * tensors["scales"].T[8:].repeat_interleave(engines.GROUP, dim=1)  # Its zero is 6
    assert_computes(layer, weight)


def test_a_stored_activation_order_counts_though_the_config_has_none():
    tensors, weight = engines.store("gptq-reordered", Random().normal((16, 128), BF16))
    layer = Linear(tensors)
    assert not finish_loading(engines.CONFIGS["gptq"], layer)
    assert_computes(layer, weight)


def test_the_g_idx_of_a_later_shard_changes_nothing():
    tensors, weight = engines.store("gptq", Random().normal((16, 128), BF16))
    layer = Linear(tensors | {"g_idx": tensors["g_idx"] + 2})
    assert not finish_loading(engines.CONFIGS["gptq"], layer)
    assert_computes(layer, weight)


def test_a_layer_with_a_parameter_that_we_do_not_read_stays_the_engines(fallbacks):
    tensors, _ = engines.store("awq", Random().normal((16, 128), BF16))
    assert finish_loading(engines.CONFIGS["awq"], Linear(tensors | {"channel_scale": torch.ones(128)}))
    (line,) = fallbacks()
    assert "channel_scale is not supported" in line


@pytest.mark.parametrize("mark", ["_accepts_prequantized_fp4", "_interleave_for_swiglu_fusion"])
def test_a_layer_that_sglang_fuses_with_fp4_activations_stays_its_own(fallbacks, mark):
    tensors, _ = engines.store("modelopt", Random().normal((16, 128), BF16))
    layer = Linear({name: torch.atleast_1d(tensor) for name, tensor in tensors.items()})
    setattr(layer, mark, True)
    assert finish_loading(engines.CONFIGS["modelopt"], layer) and layer.weight.numel()
    (line,) = fallbacks()
    assert "FP4 activation" in line


def test_a_vllm_that_the_plugin_does_not_fit_still_starts(monkeypatch, fallbacks):
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", None)
    vllm_plugin.register()
    (line,) = fallbacks()
    assert "does not fit" in line


def test_the_switch_is_off_unless_it_is_set_and_refuses_other_values(monkeypatch):
    monkeypatch.delenv("DECODEOPS", raising=False)
    assert not is_switched_on()
    for value, is_on in [("1", True), ("True ", True), ("0", False), ("", False)]:
        monkeypatch.setenv("DECODEOPS", value)
        assert is_switched_on() == is_on
    monkeypatch.setenv("DECODEOPS", "attention")
    with pytest.raises(ValueError, match="DECODEOPS must be 1 or 0, got 'attention'"):
        is_switched_on()


def test_a_fused_layer_has_the_scheme_of_its_parts():
    groups = {
        target: engines.CONFIGS[kind]["config_groups"]["group_0"] | {"targets": [target]}
        for target, kind in [("Linear", "compressed"), ("re:.*gate_proj$", "compressed-asymmetric")]
    }
    tensors, weight = engines.store("compressed-asymmetric", Random().normal((16, 128), BF16))
    layer = Linear(tensors)
    finish_loading(engines.CONFIGS["compressed"] | {"config_groups": groups}, layer)
    assert_computes(layer, weight)


@pytest.mark.parametrize(
    ("config", "make", "reason"),
    [
        (engines.EIGHT_BITS, Linear, "bits=8"),
        (engines.CONFIGS["compressed"], Linear, "not those of"),  # The layer has zero points
        (engines.CONFIGS["compressed-asymmetric"], nn.ParameterDict, "not a linear layer"),
    ],
)
def test_layers_that_the_engine_keeps_share_one_line(fallbacks, config, make, reason):
    tensors, _ = engines.store("compressed-asymmetric", Random().normal((16, 128), BF16))
    for index in range(2):
        layer = make({name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()})
        assert finish_loading(config, layer, f"layers.{index}.mlp") and layer.weight_packed.numel()
    (line,) = fallbacks()
    assert "layers.*.mlp" in line and reason in line


def fp8_layer(kind="fp8-blocks", **options):
    tensors, weight = engines.store(kind, Random().normal((16, 128), BF16))
    layer = Linear(tensors)
    assert finish_loading(engines.FP8_CONFIGS[kind], layer, **options)
    return layer, weight


@pytest.mark.parametrize("kind", engines.FP8_CONFIGS)
def test_an_fp8_layer_keeps_its_weights_and_may_load_them_again(fallbacks, kind):
    layer, weight = fp8_layer(kind)
    assert_computes(layer, weight)
    layer.weight.data = (-layer.weight.float()).to(E4M3)
    layer.quant_method.process_weights_after_loading(layer)
    assert_computes(layer, -weight)
    assert fallbacks() == []


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_trace_of_an_fp8_layer_leaves_large_batches_to_the_engine(deterministic):
    (layer, _), graphs = fp8_layer(deterministic=deterministic), []
    compiled = torch.compile(
        lambda x: layer.quant_method.apply(layer, x),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for rows in (300, 2, 64, 65):
        x = Random().normal((rows, 128))
        torch._dynamo.mark_dynamic(x, 0)
        assert compiled(x).any() == (deterministic or rows <= 64)
    assert len(graphs) == 1


def compressed_fp8(**inputs):
    """The layer's group has these activations, if any, and another group has dynamic ones."""
    config = engines.FP8_CONFIGS["fp8-rows"]
    other = config["config_groups"]["group_0"]
    own = {"targets": ["re:.*gate_proj"], "input_activations": inputs and other["input_activations"] | inputs}
    return config | {"config_groups": {"other": other, "own": own}}


@pytest.mark.parametrize(
    ("kind", "config", "scheme"),
    [
        *((kind, engines.FP8_CONFIGS[kind], scheme) for kind, scheme in engines.X_SCHEMES.items()),
        ("fp8-blocks", engines.FP8_CONFIGS["fp8-blocks"] | {"scale_fmt": "ue8m0"}, "group_e8m0"),
        ("fp8-blocks", compressed_fp8(strategy="group", group_size=128), "group"),
        ("fp8-static", compressed_fp8(strategy="tensor", dynamic=False), "tensor"),
        ("fp8-rows", compressed_fp8(), None),
        ("fp8-rows", compressed_fp8(strategy="group", group_size=32), None),
        ("fp8-rows", compressed_fp8(type="int"), None),
        ("fp8-tensor", engines.FP8_CONFIGS["fp8-static"], None),  # The engine has dropped the scale
    ],
)
def test_x_may_be_quantised_as_the_checkpoint_says(monkeypatch, kind, config, scheme):
    layer, calls = Linear(engines.store(kind, Random().normal((16, 128), BF16))[0]), []
    assert finish_loading(config, layer)
    monkeypatch.setattr(
        _shared_weights, "scaled_gemv", lambda *args, **options: calls.append((args, options))
    )
    layer.quant_method.apply(layer, torch.ones(2, 128))
    ((args, options),) = calls
    assert options["quantize_x"] == scheme
    assert args[3] is (layer.input_scale if scheme == "tensor" else None)


def test_an_input_that_the_model_has_quantised_stays_the_engines(fallbacks):
    layer, _ = fp8_layer()
    assert not layer.quant_method.apply(layer, (torch.ones(2, 128).to(E4M3), torch.ones(2, 1))).any()
    (line,) = fallbacks()
    assert "quantises their inputs" in line


@pytest.mark.parametrize(
    ("inputs", "scales", "reason"),
    [
        (128, torch.ones(16, 4), "[16, 4]"),
        (512, torch.ones(2, 8), "[2, 8]"),  # As many as there are rows
        (128, torch.ones(1, 1, dtype=torch.int32), "int32"),
        (136, torch.ones(1), "136 inputs"),
    ],
)
def test_other_fp8_layers_stay_the_engines(fallbacks, inputs, scales, reason):
    layer = Linear({"weight": torch.ones(16, inputs).to(E4M3), "weight_scale": scales})
    assert finish_loading({}, layer) and "apply" not in vars(layer.quant_method)
    (line,) = fallbacks()
    assert reason in line


def test_fp8_blocks_of_another_size_stay_the_engines(fallbacks):
    layer = Linear({"weight": torch.ones(16, 256).to(E4M3), "weight_scale_inv": torch.ones(1, 2)})
    layer.weight_block_size = [128, 192]
    assert finish_loading({}, layer) and "apply" not in vars(layer.quant_method)
    (line,) = fallbacks()
    assert "weight_block_size=[128, 192]" in line


@pytest.mark.parametrize(("method", "reason"), [(Fp8LinearMethod, "repacked"), (str, "str is not supported")])
def test_an_fp8_layer_that_the_engine_has_changed_stays_its_own(method, reason):
    layer = Linear(engines.store("fp8-blocks", Random().normal((16, 128), BF16))[0])
    layer.quant_method = method(None)
    with pytest.raises(ValueError, match=reason):
        share_fp8_linear(layer, layer.weight.clone(), None, False)
