"""Quantised folders, and `from_pretrained` with our quantizer and with the stock one."""

import pytest
import torch

from support.models import SIZES, edit_config, random_model, random_tokens, randomised, stored_tensors
from support.weights import quantise_stored

_EXPERTS = SIZES | {"num_hidden_layers": 1, "intermediate_size": 128, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 128},
    "mixtral": _EXPERTS | {"num_local_experts": 4},  # Its files have other names than the model
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "head_dim": 32},  # Stored in stacks, with biases
}


def small_model(family):
    return randomised(family, **MIXTURES[family]) if family in MIXTURES else random_model(family)


def load(folder, device="cpu", **options):
    transformers = pytest.importorskip("transformers")
    import decodeops.integrations.transformers  # noqa: F401

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model.to(device)


def load_stock(folder):
    pytest.importorskip("compressed_tensors")
    config = pytest.importorskip("transformers").CompressedTensorsConfig(run_compressed=False)
    model = load(folder, quantization_config=config, dtype=torch.bfloat16)
    assert not any(type(module).__module__.startswith("decodeops") for module in model.modules())
    return model


def write_quantised(family, kind, config, folder, layers=r"_proj|\.w\d"):
    """Returns the fp32 model that the folder stands for."""
    source = small_model(family)
    tensors, floats = quantise_stored(stored_tensors(source, folder), layers, kind)
    pytest.importorskip("safetensors.torch").save_file(
        tensors, folder / "model.safetensors", {"format": "pt"}
    )
    edit_config(folder, quantization_config=config, dtype="float16")
    return type(source).from_pretrained(None, config=source.config, state_dict=floats, dtype=torch.float32)


def assert_near(model, exact, share):
    """By the median token, since rounding can change the experts of one."""
    tokens = random_tokens(1, 12)
    with torch.no_grad():
        logits, expected = (each(tokens.to(each.device)).logits.float().cpu() for each in (model, exact))
    assert logits.isfinite().all()
    assert ((logits - expected).norm(dim=2) / expected.norm(dim=2)).median() <= share
