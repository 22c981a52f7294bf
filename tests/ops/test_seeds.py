"""Seeds and offsets are 64 bits, signed or not, as those of `torch.seed` and `torch.manual_seed` are."""

import pytest
import torch

import decodeops
from cases import TYPICAL
from support import backends
from support.registry import run
from support.tensors import assert_same_bits

# Each with the int64 that has its bits.
NUMBERS = {2**63 + 5: 5 - 2**63, 2**64 - 1: -1, 2**63: -(2**63), 2**63 - 1: 2**63 - 1, 5: 5, -7: -7}


def draws(sample, device, name, value):
    """Equal rows draw alike, so each row's logits are its own."""
    logits = torch.arange(8.0, device=device)[:, None].mul(torch.arange(4096, device=device)).sin()
    return sample(logits, **{"seeds": 1, "offsets": 2, name: value}).tolist()


@backends.on_public_ops
@pytest.mark.parametrize("name", ["seeds", "offsets"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_number_draws_as_its_bits_do(backend, name, compiled):
    torch.compiler.reset()
    sample = torch.compile(decodeops.sample, fullgraph=True) if compiled else decodeops.sample
    tokens = [draws(sample, backend.device, name, number) for number in NUMBERS]
    signed = torch.tensor(list(NUMBERS.values()), device=backend.device)
    assert tokens == [draws(decodeops.sample, backend.device, name, value) for value in signed]
    assert len(set(map(tuple, tokens))) == len(NUMBERS)


@pytest.mark.parametrize("name", ["seeds", "offsets"])
@pytest.mark.parametrize("number", [2**64, -(2**63) - 1])
def test_a_number_beyond_64_bits_is_refused(name, number):
    with pytest.raises(ValueError, match=rf"sample: {name} must be from -2\^63 to 2\^64 - 1, got {number}"):
        draws(decodeops.sample, "cpu", name, number)


@pytest.mark.parametrize("case", [case for case in TYPICAL if "seeds" in case.args()], ids=str)
def test_unsigned_tensors(backend, case):
    args = case.args()
    signed = {name: args[name].long() | -(2**63) for name in ("seeds", "offsets")}
    unsigned = {name: tensor.view(torch.uint64) for name, tensor in signed.items()}
    assert_same_bits(run(backend, case.op, args | unsigned), run(backend, case.op, args | signed))
