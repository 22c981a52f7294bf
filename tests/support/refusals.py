"""Ways to spoil an argument, and the check that an op refuses it."""

import pytest
import torch

import decodeops
from support.tensors import embedded


def changed(args, changes):
    """Each change is a new value, or a function of the old one."""
    return args | {
        name: change(args[name]) if callable(change) else change for name, change in changes.items()
    }


def refusal(ops, op, args):
    """The first line of the error. If there is a GPU at work, it must still be."""
    with pytest.raises(RuntimeError, match=rf"^{op}: \w+(\[\d+\])? must be .+, got .+") as error:
        getattr(ops, op)(**args)
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        assert decodeops.argmax(torch.arange(100.0, device="cuda")).item() == 99
    return str(error.value).splitlines()[0]


def assert_refused(backend, op, args, argument=""):
    message = refusal(backend, op, args)
    assert message.startswith(f"{op}: {argument}")
    assert message == refusal(decodeops, op, args)
    return message


def misaligned(tensor):
    return embedded(tensor, aligned=False)


def gapped(tensor):
    return embedded(tensor, inner_step=2)


def broadcast(tensor):
    return tensor[:1].expand_as(tensor)


def to(dtype):
    return lambda tensor: tensor.to(dtype)


def zeros(*shape):
    return lambda tensor: tensor.new_zeros(shape)
