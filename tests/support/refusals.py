"""Ways to spoil an argument, and the check that an op refuses it."""

import pytest

import decodeops
from support.tensors import embedded


def refusal(ops, op, args):
    with pytest.raises(RuntimeError, match=rf"^{op}: \w+ must be .+, got .+") as error:
        getattr(ops, op)(**args)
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
