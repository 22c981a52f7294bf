"""Cross-checks of the 8-bit products with sgl-kernel, whose ops are called as docs/migration.md maps them."""

import pytest
import torch

import decodeops
from cases import scaled
from cases.scaled import I8, SCALINGS, name_of
from decodeops import formats
from support import qserve
from support.tensors import BF16, E4M3, E5M2, F16, Copier, Random

pytestmark = pytest.mark.cuda
each_batch = pytest.mark.parametrize("rows", [1, 16, 40, 300])
N, K = 512, 1024


def assert_agree(ours, theirs):
    """Within two roundings of the largest result: its sums are less exact than ours."""
    assert ours.dtype == theirs.dtype
    tolerance = 2 * torch.finfo(ours.dtype).eps * theirs.abs().max().item()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@each_batch
@pytest.mark.parametrize("dtype", [E4M3, I8], ids=name_of)
def test_scaled_mm(sgl, dtype, rows):
    args = scaled.scaled(Random(device="cuda"), N, K, rows, dtype=dtype, bias=BF16)
    multiply = sgl.int8_scaled_mm if dtype == I8 else sgl.fp8_scaled_mm
    theirs = multiply(
        args["x"], args["weight"].T, args["x_scales"], args["weight_scales"], BF16, args["bias"]
    )
    assert_agree(decodeops.scaled_gemv(**args), theirs)


@each_batch
@pytest.mark.usefixtures("sgl")
def test_block_scales(rows):
    """fp8_blockwise_scaled_mm has left sgl-kernel. This is the Triton kernel that SGLang has in its place."""
    kernels = pytest.importorskip("sglang.kernels.ops.quantization.fp8_kernel")
    args = scaled.scaled(Random(device="cuda"), N, K, rows, scaling=SCALINGS["block"])
    operands = args["x"], args["weight"], args["x_scales"], args["weight_scales"]
    assert_agree(
        decodeops.scaled_gemv(**args), kernels.w8a8_block_fp8_matmul_triton(*operands, [128, 128], BF16)
    )


@each_batch
@pytest.mark.parametrize(("dtype", "x_dtype"), [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)], ids=name_of)
def test_bmm_fp8(sgl, dtype, x_dtype, rows):
    types = {"dtype": dtype, "x_dtype": x_dtype, "scaling": SCALINGS["tensor"]}
    args = scaled.scaled(Random(device="cuda"), N, 128, rows, matrices=16, **types)
    theirs = sgl.bmm_fp8(args["x"], args["weight"].mT, args["x_scales"], args["weight_scales"], BF16)
    assert_agree(decodeops.scaled_gemv(**args), theirs)


@each_batch
@pytest.mark.parametrize("kind", ["per_channel", "per_group"])
def test_qserve(sgl, kind, rows):
    random = Random()
    stored, _ = Copier("cuda")(getattr(qserve, kind)(random, N, K))
    x, ascales = Copier("cuda")(
        (random.integers((rows, K), -127, 128, I8), random.uniform((rows,), 0.01, 0.02, F16))
    )
    if kind == "per_group":
        theirs = sgl.qserve_w4a8_per_group_gemm(x, ascales=ascales, **stored)
    else:
        a_ssums = (x.float().sum(dim=1) * ascales).half()
        theirs = sgl.qserve_w4a8_per_chn_gemm(x, ascales=ascales, a_ssums=a_ssums, **stored)
    packed = getattr(formats, f"from_qserve_{kind}")(**stored)
    assert_agree(
        decodeops.gemv_int4(x=x, **packed._asdict(), x_scales=ascales.float(), out_dtype=F16), theirs
    )


def test_awq_dequantize(sgl):
    random = Random(device="cuda")
    qweight, qzeros = (
        random.integers((rows, N // 2), 0, 256, torch.uint8).view(torch.int32) for rows in (K, K // 128)
    )
    tensors = {"qweight": qweight, "scales": random.uniform((K // 128, N), 0.01, 0.02, F16), "qzeros": qzeros}
    packed = formats.from_checkpoint({"quant_method": "awq", "bits": 4, "group_size": 128}, tensors)
    assert torch.equal(decodeops.dequantize_int4(**packed._asdict()).T, sgl.awq_dequantize(**tensors))
