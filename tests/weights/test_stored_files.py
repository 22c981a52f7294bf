"""State dicts of format version 1, as release 0.1.0 stored them, load whole and compute the same."""

from pathlib import Path

import pytest
import torch
from format_1 import write
from torch import nn

from decodeops.linear import load_linears
from support import backends
from support.tensors import assert_same_bits

pytestmark = backends.on_public_ops


def read(name):
    state = pytest.importorskip("safetensors.torch").load_file(
        Path(write.__file__).with_name(f"{name}.safetensors")
    )
    return state, state.pop("example.x"), state.pop("example.y")


def assert_computes(module, x, y, device):
    """Sums may be taken in another order, so a result may be rounded the other way."""
    with torch.no_grad():
        out = module.to(device)(x.to(device)).cpu()
    assert out.dtype == y.dtype
    assert (out.double() - y).norm() <= max(torch.finfo(y.dtype).eps, 1e-5) * y.double().norm()


@pytest.mark.parametrize("name", write.MODULES)
def test_a_stored_state_dict_loads(backend, name):
    (state, x, y), module = read(name), write.MODULES[name][1]()
    module.load_state_dict({key: tensor.clone() for key, tensor in state.items()}, assign=name == "model")
    assert_computes(module, x, y, backend.device)

    stored_again = module.cpu().state_dict()
    assert stored_again.keys() == state.keys()
    assert_same_bits([stored_again[key] for key in state], list(state.values()))


@pytest.mark.parametrize("name", [name for name in write.MODULES if name.startswith(("int4", "nvfp4"))])
def test_a_stored_layer_tells_its_own_options(backend, name):
    state, x, y = read(name)
    model = nn.Sequential(write.linear(x.dtype, "bias" in state))
    assert load_linears(model, None, {f"0.{key}": tensor for key, tensor in state.items()}) == {}
    assert_computes(model, x, y, backend.device)
