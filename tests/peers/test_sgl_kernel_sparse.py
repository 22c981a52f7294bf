"""Cross-checks of sparse attention with sgl-kernel, whose ops are called as docs/migration.md maps them."""

import pytest
import torch

import decodeops
from cases import sparse
from oracles import expectations
from support.tensors import BF16, F16, Random, assert_same_bits, short_name

pytestmark = pytest.mark.cuda


@pytest.fixture
def sgl():
    return pytest.importorskip("sgl_kernel.sparse_flash_attn")


def counted(count, entries):
    return entries.where(torch.arange(entries.shape[3], device=entries.device) < count[..., None], 0)


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "chunk"])
@pytest.mark.parametrize("per_head", [False, True], ids=["all", "mergehead"])
@pytest.mark.parametrize(("q_len", "kv_len"), [(4096, 4096), (1000, 5000)])
def test_vertical_slash_indices(sgl, q_len, kv_len, per_head, causal):
    """It needs distinct verticals, and the main diagonal: without that it can drop late verticals."""
    random, heads = Random(device="cuda"), 4
    args = sparse.pattern(random, [(q_len, kv_len)], heads, slashes=30, causal=causal)
    verticals = [random.permutation(kv_len)[:200].sort().values for _ in range(heads)]
    args["verticals"] = torch.stack(verticals)[None].int()
    counts = [[200, 1, 77, 199], [30, 2, 17, 29]] if per_head else [[200] * heads, [30] * heads]
    counts = torch.tensor(counts, dtype=torch.int32, device="cuda")
    args["slashes"][0, range(heads), counts[1] - 1] = 0

    theirs = args["q_lens"], args["kv_lens"], args["verticals"], args["slashes"]
    if per_head:
        args["vertical_counts"], args["slash_counts"] = counts
        lists = sgl.convert_vertical_slash_indexes_mergehead(*theirs, *counts, q_len, 64, 64, causal)
    else:
        lists = sgl.convert_vertical_slash_indexes(*theirs, q_len, 64, 64, causal)
    ours = decodeops.vertical_slash_indices(**args)
    assert_same_bits(ours[:2], (lists[0], counted(*lists[:2])))
    assert_same_bits(ours[2:], (lists[2], counted(*lists[2:])))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short_name)
@pytest.mark.parametrize("packed", [False, True], ids=["fixed", "varlen"])
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "chunk"])
@pytest.mark.parametrize("options", [{}, {"soft_cap": 5.0}], ids=["plain", "cap"])
def test_sparse_attention(sgl, options, causal, packed, dtype):
    """Its results and ours lie within the same bounds. Its ALiBi does not match its own docstring's."""
    shape = {"heads": (4, 2), "head_size": 128, "dtype": dtype, "packed": packed, "verticals": 150}
    args = sparse.attention(Random(device="cuda"), [(1024, 1024)] * 2, causal=causal, **shape, **options)
    for count, entries in (sparse.LISTS[:2], sparse.LISTS[2:]):
        args[entries] = counted(args[count], args[entries])
    tensors = [args[name].nan_to_num() for name in ("q", "k", "v", *sparse.LISTS)]
    keywords = {"softcap": args.get("soft_cap", 0.0), "causal": causal, "return_softmax_lse": True}
    if packed:
        out, lse = sgl.sparse_attn_varlen_func(
            *tensors, args["q_indptr"], args["kv_indptr"], 1024, 1024, **keywords
        )
    else:
        out, lse = sgl.sparse_attn_func(*tensors, **keywords)

    expected_out, _ = expectations("sparse_attention", args)
    ours = decodeops.sparse_attention(**args)
    expected_out.check(ours[0])
    expected_out.check(out)
    has_keys = ours[1].isfinite()
    lse = lse.view(2, 4, 1024).mT.reshape(has_keys.shape)  # Requests come first, whatever its shape says
    torch.testing.assert_close(lse[has_keys], ours[1][has_keys], rtol=1e-4, atol=1e-3)
