"""A cross-check with sgl-kernel's grouped product, called as docs/migration.md maps it."""

import pytest

import decodeops
from cases import experts
from support.tensors import Random

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("rows", [8, 300])
def test_fp8_blockwise_scaled_grouped_mm(sgl, rows):
    from benchmark.contenders.sglang_experts import grouped_mm

    shape = {"experts": 16, "n": 512, "k": 1024, "batch": rows, "top_k": 1}
    args = experts.product(Random(device="cuda"), "fp8", quantized_x=True, **shape)
    ids = args["expert_ids"] = args["expert_ids"].sort(dim=0).values
    theirs = grouped_mm(args["x"], args["x_scales"], ids, 16, 512)(args["weight"], args["weight_scales"])
    difference = decodeops.moe_gemv(**args)[:, 0].float() - theirs
    # Each side rounds to bf16, and ours rounds x as well.
    assert (difference.norm(dim=1) < 0.01 * theirs.float().norm(dim=1)).all()
