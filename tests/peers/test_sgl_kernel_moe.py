"""Cross-checks of the routing ops and the 8-bit quantisers with sgl-kernel, as docs/migration.md maps them.

For the ops that have left sgl-kernel, the check is with what SGLang runs in their place.
"""

import pytest
import torch

import decodeops
from cases import moe, quantize8
from support.tensors import BF16, E4M3, F32, FLOATS, Random, assert_same_bits, short_name

pytestmark = pytest.mark.cuda
DEVICE = "cuda"
TOKENS, EXPERTS, TOP_K, HIDDEN = 37, 128, 8, 2048


@pytest.fixture
def random():
    return Random(device=DEVICE)


def sglang_ops(module):
    return pytest.importorskip(f"sglang.kernels.ops.{module}")


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def assert_same_routing(ours, theirs, rtol=2e-5):
    assert_same_bits(ours[1], theirs[1])
    torch.testing.assert_close(ours[0], theirs[0], rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("experts", [8, 60, 128])
@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_softmax(sgl, random, dtype, experts, renormalize):
    """No row has a tie, which it does not always give to the lowest expert."""
    logits = (random.uniform((TOKENS, experts)).argsort(dim=1) / 16).to(dtype)
    theirs = empty(TOKENS, 4, dtype=F32), empty(TOKENS, 4)
    sgl.topk_softmax(*theirs, logits, renormalize)
    assert_same_routing(decodeops.moe_route(logits, 4, renormalize=renormalize), theirs)


def test_topk_softmax_with_a_cap_and_a_bias(sgl, random):
    """Its tanh is the hardware's approximation, whose error the cap multiplies."""
    logits, bias = random.normal((TOKENS, EXPERTS)), random.uniform((EXPERTS,))
    theirs = empty(TOKENS, TOP_K, dtype=F32), empty(TOKENS, TOP_K)
    sgl.topk_softmax(*theirs, logits, moe_softcapping=10.0, correction_bias=bias)
    assert_same_routing(decodeops.moe_route(10 * (logits / 10).tanh() + bias, TOP_K), theirs, rtol=2e-4)


def test_topk_sigmoid(sgl, random):
    args = moe.logits(random, TOKENS, bias=F32, sigmoid=True, renormalize=True)
    theirs = empty(TOKENS, TOP_K, dtype=F32), empty(TOKENS, TOP_K)
    sgl.topk_sigmoid(*theirs, args["logits"], True, args["bias"])
    assert_same_routing(decodeops.moe_route(**args), theirs)


@pytest.mark.parametrize("scales_output", [False, True])
def test_moe_fused_gate(random, scales_output):
    args = moe.logits(random, TOKENS, **moe.DEEPSEEK, shared_experts=1, scale=2.5)
    weights, ids = sglang_ops("moe.moe_fused_gate").moe_fused_gate(
        args["logits"],
        args["bias"],
        TOP_K + 1,
        num_fused_shared_experts=1,
        routed_scaling_factor=2.5,
        apply_routed_scaling_factor_on_output=scales_output,
        num_expert_group=8,
        topk_group=4,
    )
    assert_same_routing(decodeops.moe_route(**args), (weights if scales_output else 2.5 * weights, ids))


@pytest.mark.parametrize(("tokens", "experts", "block_size"), [(1, 128, 16), (37, 8, 4), (300, 256, 64)])
def test_moe_align_block_size(sgl, random, tokens, experts, block_size):
    """It leaves an expert's pairs in any order, and counts the id -1 as one more expert."""
    ids = random.integers((tokens, TOP_K), 0, experts, torch.int32)
    offsets, pairs, _, block_experts = decodeops.moe_align(ids, experts, block_size=block_size)
    theirs = torch.empty_like(pairs), torch.empty_like(block_experts), empty(1)
    sgl.moe_align_block_size(ids, experts + 1, block_size, *theirs, empty(experts + 2), True)
    used = theirs[2].item()
    assert used == offsets[-1]
    assert_same_bits(block_experts[: used // block_size], theirs[1][: used // block_size])
    in_order = [run.sort().values for run in theirs[0][:used].split(offsets.diff().tolist())]
    assert_same_bits(pairs[:used], torch.cat(in_order))


def test_prepare_moe_input(sgl, random):
    ids = random.integers((TOKENS, TOP_K), 0, EXPERTS, torch.int32)
    offsets, pairs, rows, row_experts = decodeops.moe_align(ids, EXPERTS)
    their_offsets, sizes, tokens, their_rows = (
        empty(EXPERTS + 1),
        empty(2, EXPERTS, 3),
        *empty(2, ids.numel()),
    )
    sgl.prepare_moe_input(ids, their_offsets, *sizes, tokens, their_rows, EXPERTS, 768, HIDDEN)
    assert_same_bits((offsets, offsets.diff()), (their_offsets, sizes[0, :, 0]))
    assert_same_bits(row_experts[rows.flatten()], row_experts[their_rows])
    assert_same_bits((pairs // TOP_K)[rows.flatten()], tokens[their_rows])


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=short_name)
def test_shuffle_rows(sgl, random, dtype):
    x, sources = random.normal((TOKENS, HIDDEN), dtype), random.integers((100,), 0, TOKENS, torch.int32)
    assert_same_bits(decodeops.moe_permute(x, sources, 1), sgl.shuffle_rows(x, sources, (100, HIDDEN)))


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_apply_shuffle_mul_sum(sgl, random, dtype):
    y, weights = random.normal((TOKENS * TOP_K, HIDDEN), dtype), random.uniform((TOKENS, TOP_K), dtype=dtype)
    rows, theirs = random.permutation(len(y)).int(), empty(TOKENS, HIDDEN, dtype=dtype)
    sgl.apply_shuffle_mul_sum(y, theirs, rows, weights.flatten())
    torch.testing.assert_close(decodeops.moe_combine(y, weights, rows.view(TOKENS, TOP_K)), theirs)


def test_pre_and_post_reorder_for_a_range_of_experts(random):
    kernels, first, local = sglang_ops("moe.ep_moe_kernels"), 32, 64
    weights, ids = decodeops.moe_route(random.normal((TOKENS, EXPERTS)), TOP_K)
    _, pairs, rows, _ = decodeops.moe_align(ids, local, first_expert=first)
    their_ids = (ids - first).masked_fill(rows == -1, local)
    x = random.normal((TOKENS, HIDDEN), BF16)
    y, out = x.new_zeros((len(pairs), HIDDEN)), torch.empty_like(x)
    kernels.pre_reorder_for_cutlass_moe(x, y, rows, their_ids, None, local, TOP_K, TOKENS, HIDDEN)
    assert_same_bits(decodeops.moe_permute(x, pairs, TOP_K), y)
    kernels.post_reorder_for_cutlass_moe(y, out, rows, their_ids, weights, local, TOP_K, TOKENS, HIDDEN, 1.0)
    torch.testing.assert_close(decodeops.moe_combine(y, weights, rows), out)


def assert_same_quantisation(ours, quantize, x, scales=None):
    """It divides approximately, so a value that is all but a tie may get the neighbouring code."""
    codes, scales = torch.empty_like(ours[0]), torch.zeros_like(ours[1]) if scales is None else scales
    quantize(x, codes, scales)
    torch.testing.assert_close(ours[1], scales, rtol=3e-7, atol=0)
    exact = (x.double().view(scales.numel(), -1) / scales.view(-1, 1)).view_as(x)
    our_error, their_error = ((each.double() - exact).abs() for each in (ours[0], codes))
    assert ((our_error - their_error).abs() <= 1e-6 * exact.abs()).all()


@pytest.fixture
def x(random):
    return quantize8.activations(random, TOKENS, HIDDEN)["x"]


def test_per_token_quant_fp8(sgl, x):
    assert_same_quantisation(decodeops.quantize_fp8(x), sgl.sgl_per_token_quant_fp8, x)


@pytest.mark.parametrize("group_size", [32, 128])
def test_per_token_group_quant_fp8(sgl, x, group_size):
    def theirs(*tensors):
        sgl.sgl_per_token_group_quant_fp8(*tensors, group_size, 1e-10, -448, 448)

    assert_same_quantisation(decodeops.quantize_fp8(x, group_size=group_size), theirs, x)


def test_per_token_group_quant_int8(sgl, x):
    """It rounds towards zero."""
    codes, scales = decodeops.quantize_int8(x, group_size=128)
    theirs = torch.empty_like(codes), torch.empty_like(scales)
    sgl.sgl_per_token_group_quant_int8(x, *theirs, 128, 1e-10, -128, 127)
    torch.testing.assert_close(scales, theirs[1], rtol=3e-7, atol=0)
    assert (codes.abs() - theirs[0].abs()).unique().tolist() == [0, 1]
    assert (codes.int() * theirs[0] >= 0).all()


def test_power_of_two_scales(sgl, x):
    """It packs the scales' exponents four to an int32, by columns."""
    codes, scales = decodeops.quantize_fp8(x[:36], group_size=128, power_of_two=True)
    theirs = torch.empty_like(codes), empty(HIDDEN // 128 // 4, 36).T
    sgl.sgl_per_token_group_quant_fp8(x[:36], *theirs, 128, 1e-10, -448, 448, scale_ue8m0=True)
    exponents = theirs[1].contiguous().view(torch.uint8)
    assert_same_bits((codes, scales), (theirs[0], (exponents.int() << 23).view(F32)))


@pytest.mark.parametrize("is_static", [False, True])
def test_per_tensor_quant_fp8(x, is_static):
    def theirs(*tensors):
        sglang_ops("quantization.per_tensor_quant_fp8").per_tensor_quant_fp8(*tensors, is_static)

    scale = torch.tensor([0.7], device=DEVICE) if is_static else None
    assert_same_quantisation(decodeops.quantize_fp8(x, scale, per_tensor=True), theirs, x, scale)
