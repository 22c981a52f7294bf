"""The GEMVs on a trained model's matrices. DECODEOPS_TEST_MODEL may name a folder that holds the model."""

import os
from pathlib import Path

import pytest

from decodeops import formats
from oracles import assert_right
from support.tensors import BF16, Random

MODEL, FILE, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors", "model.layers.11"
FORMATS = {
    "int4": ("gemv_int4", formats.quantize_int4),
    "int4-asymmetric": ("gemv_int4", lambda weight: formats.quantize_int4(weight, 64, symmetric=False)),
    "nvfp4": ("fp4_gemv", formats.quantize_nvfp4),
}


@pytest.fixture(scope="module")
def checkpoint():
    safetensors = pytest.importorskip("safetensors")
    if folder := os.environ.get("DECODEOPS_TEST_MODEL"):
        return safetensors.safe_open(Path(folder, FILE), "pt")
    try:
        path = pytest.importorskip("huggingface_hub").hf_hub_download(MODEL, FILE)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    return safetensors.safe_open(path, "pt")


@pytest.mark.parametrize(("op", "quantize"), FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    ("matrix", "rows"),
    [("self_attn.q_proj", 1), ("self_attn.k_proj", 16), ("mlp.gate_proj", 1), ("mlp.down_proj", 4)],
)
def test_smollm2(backend, checkpoint, op, quantize, matrix, rows):
    weight = checkpoint.get_tensor(f"{LAYER}.{matrix}.weight")
    x = Random(matrix).normal((rows, weight.shape[1]), BF16)
    (out,) = assert_right(backend, op, {"x": x, **quantize(weight)._asdict()})

    # Rounding to 4 bits moves a product by about a tenth of its size. A wrong layout moves it by all of it.
    unquantised = x.float() @ weight.float().T
    assert (out - unquantised).norm() < 0.2 * unquantised.norm()
