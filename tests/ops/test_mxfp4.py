"""What MXFP4's scales mean, and gpt-oss's experts from their stored tensors."""

import math

import pytest
import torch

from cases import gemv
from decodeops import formats
from support.marks import each_float
from support.tensors import BF16, F32, Random

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def every_scale():
    """Every code under every scale, beside blocks whose scales are up to 2^90 larger, and the values."""
    scales = (torch.arange(256)[:, None] + torch.tensor([0, 1, 30, 90])).clamp(max=254).to(torch.uint8)
    scales[255, 0] = 255
    powers = (2.0 ** (scales.double() - 127)).where(scales < 255, math.nan)
    values = E2M1.repeat(8) * powers.repeat_interleave(32, dim=1)
    return formats.pack_fp4(E2M1.repeat(256, 8)), scales, values.float()


def test_the_dequantiser_reads_every_scale(backend):
    codes, scales, values = every_scale()
    out = backend.dequantize_fp4(codes, scales, out_dtype=F32)
    torch.testing.assert_close(out, values, rtol=0, atol=0, equal_nan=True)


@each_float
@pytest.mark.parametrize("inputs", [[1, 45], list(range(0, 128, 7))], ids=["few", "many"])
def test_a_small_scale_is_exact_beside_large_ones(backend, dtype, inputs):
    codes, scales, values = every_scale()
    out = backend.fp4_gemv(codes, scales, torch.eye(128, dtype=dtype)[inputs], out_dtype=F32)
    is_finite = values.isfinite().all(dim=1)
    assert out[:, is_finite].equal(values[is_finite][:, inputs].T)
    assert out[:, 255].isnan().all()


def test_scales_of_the_other_format_are_refused(backend):
    args = gemv.fp4(Random())
    with pytest.raises(RuntimeError, match=r"weight_scales.*K / 32.*NVFP4's are float8_e4m3fn"):
        backend.fp4_gemv(**args | {"weight_scales": args["weight_scales"].view(torch.uint8)})


def stored_experts(experts=4, hidden=160, inner=96):
    random, tensors = Random(), {}
    for name, n, k in [("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)]:
        tensors[f"{name}_blocks"] = random.integers((experts, n, k // 32, 16), 0, 256, torch.uint8)
        tensors[f"{name}_scales"] = random.integers((experts, n, k // 32), 122, 126, torch.uint8)
        tensors[f"{name}_bias"] = random.normal((experts, n), BF16)
    return tensors


@pytest.mark.parametrize("tokens", [1, 20])
def test_gpt_oss_experts_match_transformers(backend, tokens):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    tensors, random = stored_experts(), Random(1)
    config = transformers.GptOssConfig(num_local_experts=4, hidden_size=160, intermediate_size=96)
    stock, names = GptOssExperts(config).requires_grad_(False), ("gate_up_proj", "down_proj")
    for name in names:
        stored = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        getattr(stock, name).copy_(convert_moe_packed_tensors(*stored, dtype=F32))
        getattr(stock, f"{name}_bias").copy_(tensors[f"{name}_bias"])
    x = random.normal((tokens, 160), BF16)
    weights, ids = random.normal((tokens, 4)).softmax(dim=-1).topk(2)

    up, down = (
        formats.read_mxfp4(tensors, name)._asdict() | {"bias": tensors[f"{name}_bias"]} for name in names
    )
    gate = {"gated": True, "gate_layout": "interleaved", "activation": "swiglu_oai", "gate_limit": 7.0}
    inner = backend.moe_gemv(x=x, expert_ids=ids, **up, **gate)
    out = backend.moe_gemv(x=inner, expert_ids=ids, routing_weights=weights, out_dtype=F32, **down)
    expected = stock(x.float(), ids, weights)
    assert inner.max() == 56  # Both clamps were reached
    assert (out - expected).norm() < 2**-8 * expected.norm()  # `inner` is rounded to bf16


def test_the_reader_gives_views_under_each_naming():
    stored = stored_experts()
    blocks, scales = stored["down_proj_blocks"], stored["down_proj_scales"]
    for tensors in [
        {"w.blocks": blocks, "w.scales": scales},
        {"w.weight_packed": blocks[0].flatten(1), "w.weight_scale": scales[0].view(torch.float8_e8m0fnu)},
    ]:
        weight, weight_scales = formats.read_mxfp4(tensors, "w")
        assert (weight.data_ptr(), weight.shape[-2:]) == (blocks.data_ptr(), (160, 48))
        assert (weight_scales.data_ptr(), weight_scales.dtype) == (scales.data_ptr(), torch.uint8)


@pytest.mark.parametrize(
    "change", [lambda s: s[..., 1:], lambda s: s.view(torch.float8_e4m3fn)], ids=["short", "nvfp4"]
)
def test_the_reader_refuses_other_tensors(change):
    tensors = stored_experts()
    with pytest.raises(ValueError, match="must have up_proj_blocks and up_proj_scales or"):
        formats.read_mxfp4(tensors, "up_proj")
    tensors["down_proj_scales"] = change(tensors["down_proj_scales"])
    with pytest.raises(ValueError, match="down_proj_blocks and down_proj_scales must be uint8"):
        formats.read_mxfp4(tensors, "down_proj")
