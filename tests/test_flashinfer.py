"""Cross-checks with FlashInfer, at FlashInfer-Bench's tolerance. Its LSEs are in base 2."""

import pytest
import torch

import decodeops
from cases import BY_NAME
from cases.attention import TRACES
from support.tensors import BF16, Random

pytestmark = pytest.mark.cuda


@pytest.fixture
def flashinfer():
    return pytest.importorskip("flashinfer")


@pytest.mark.parametrize("trace", TRACES)
def test_paged_decode_on_serving_captures(flashinfer, trace):
    args = BY_NAME[f"gqa_paged_decode-{trace}"].args()
    requests, q_heads, head_size = args["q"].shape
    _, page_size, kv_heads, _ = args["k_cache"].shape

    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    last_page_len = torch.ones(requests, dtype=torch.int32, device="cuda")
    table = args["kv_indptr"], args["kv_indices"], last_page_len
    wrapper.plan(*table, q_heads, kv_heads, head_size, page_size, q_data_type=BF16, kv_data_type=BF16)
    caches = args["k_cache"].nan_to_num(), args["v_cache"].nan_to_num()
    theirs = wrapper.run(args["q"], caches, return_lse=True)

    ours = decodeops.gqa_paged_decode(**args, lse_base2=True)
    torch.testing.assert_close(ours, tuple(theirs), rtol=1e-2, atol=1e-2)


def test_merge_state(flashinfer):
    random = Random(device="cuda")
    args = [random.normal(*spec) for spec in [((16, 32, 128), BF16), ((16, 32),)] * 2]
    ours = decodeops.merge_state(*args, lse_base2=True)
    torch.testing.assert_close(ours, tuple(flashinfer.merge_state(*args)), rtol=1e-2, atol=1e-2)
