"""The parts of the vLLM and SGLang plugins that need neither engine."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import decodeops
from decodeops.integrations import vllm as vllm_plugin
from decodeops.integrations._quantized import Takeover
from decodeops.integrations._rows import rows_in_pieces
from decodeops.integrations.sglang.attention import DecodeKernel
from support import engines
from support.tensors import BF16, E4M3, F16, Random, assert_same_bits


def test_a_query_in_pieces_is_its_tokens_one_by_one():
    random, counts, lengths = Random(), torch.tensor([1, 0, 65, 32]), torch.tensor([9, 0, 80, 32])
    table, (k, v) = random.permutation(20).view(4, 5), random.normal((2, 20, 16, 1, 8))
    q = random.normal((98, 2, 8))
    rows = rows_in_pieces(98, table, lengths, [0, *counts.cumsum(0).tolist()])
    options = {"seq_lens": rows.seq_lens, "q_indptr": rows.q_indptr, "max_q_len": rows.max_q_len}
    out, _ = decodeops.gqa_paged_decode(q, k, v, None, rows.table, **options)

    own_lengths = torch.cat([torch.arange(n - c, n) + 1 for c, n in zip(counts, lengths, strict=True)])
    tables = table.repeat_interleave(counts, dim=0)
    torch.testing.assert_close(
        out, decodeops.gqa_paged_decode(q, k, v, None, tables, seq_lens=own_lengths)[0]
    )


def call_as_sglang(stock, cache_dtype=BF16, v_size=16, **options):
    random = Random()
    q, k, v = (random.normal(shape, BF16) for shape in [(2, 4, 16), (9, 2, 16), (9, 2, v_size)])
    k, v, out = k.to(cache_dtype), v.to(cache_dtype), torch.zeros_like(q)
    indices = torch.tensor([0, 3, 7, 0]).int(), torch.tensor([4, 2, 8, 1, 3, 5, 7, 0, 0])
    DecodeKernel(stock, False)(q, k, v, out, *indices, None, None, None, 8, 0.3, 0.5, 2.0, **options)
    return out, (q, k[:, None], v[:, None], indices[0][:3], indices[1], 0.3)


def test_sglangs_scales_and_options_reach_the_op(fallbacks):
    sinks = torch.arange(4.0)
    out, arguments = call_as_sglang(None, E4M3, logit_cap=3.0, sinks=sinks, page_size=4, use_pdl=True)
    scales = {"k_scale": torch.tensor(0.5), "v_scale": torch.tensor(2.0)}
    assert_same_bits(out, decodeops.gqa_paged_decode(*arguments, soft_cap=3.0, sinks=sinks, **scales)[0])
    assert fallbacks() == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"has_mla": True}, "has_mla"),
        ({"xai_temperature_len": 1024}, "xai_temperature_len"),
        ({"of_a_later_release": torch.zeros(2)}, "of_a_later_release"),
        ({"v_size": 8}, "values of [2, 8]"),
        ({"cache_dtype": F16}, "torch.float16 cache"),
    ],
)
def test_sglang_keeps_the_calls_that_we_cannot_take(fallbacks, options, reason):
    calls = []
    for _ in range(2):
        out, _ = call_as_sglang(lambda *arguments, **_: calls.append(arguments[-3:]), **options)
    assert calls == [(0.3, 0.5, 2.0)] * 2 and not out.any()
    (line,) = fallbacks()
    assert reason in line


class StockConfig:
    """As an engine's, with a method that notes the layers that it repacks."""

    def __init__(self):
        self.packed_modules_mapping, self.repacked = {"gate_up_proj": ["gate_proj", "up_proj"]}, []

    def get_quant_method(self, layer, prefix):
        return SimpleNamespace(process_weights_after_loading=self.repacked.append)


class Linear(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.input_size, self.logical_widths = 128, [16]
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))


def finish_loading(config, layer, prefix="layers.0.gate_up_proj"):
    """Returns whether the engine's own method got the layer."""
    stock = StockConfig()
    Takeover(stock, config, Linear, bool, bool)(layer, prefix).process_weights_after_loading(layer)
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
    with pytest.raises(RuntimeError, match="cannot load weights again"):
        layer.quant_method.process_weights_after_loading(layer)


def test_symmetric_gptq_ignores_its_zero_points_as_marlin_does():
    tensors, weight = engines.store("gptq", Random().normal((16, 128), BF16))
    layer = Linear(tensors | {"qzeros": tensors["qzeros"] * 0})
    finish_loading(engines.CONFIGS["gptq"], layer)
    assert_computes(layer, weight)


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
