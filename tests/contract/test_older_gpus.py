"""The kernels with a path of their own for GPUs without TMA, wgmma and clusters, on the emulator."""

import ctypes

import pytest

from cases import CASES
from oracles import assert_right
from support import backends

OPS = (
    "gemv",
    "gemv_int4",
    "fp4_gemv",
    "scaled_gemv",
    "moe_gemv",
    "gqa_paged_decode",
    "mla_paged_decode",
    "sparse_mla_decode",
    "indexer_logits",
    "topk_indices",
    "rope_paged_decode",
    "sparse_attention",
    "gated_delta_decode",
    "decoder_layers",
)
CHOSEN = [case for case in CASES if case.op in OPS and case.sanitize and not case.large]


@pytest.fixture
def older_gpu():
    emulate_hopper = ctypes.CDLL(backends.emulator_path()).emulate_hopper
    emulate_hopper(False)
    yield
    emulate_hopper(True)


@backends.on("emulator")
@pytest.mark.parametrize("case", CHOSEN, ids=str)
def test_right(backend, older_gpu, case):
    assert_right(backend, case.op, case.args())
