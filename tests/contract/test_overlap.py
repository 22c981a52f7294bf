"""Contract, point 7: no element that an op writes shares memory with another, unless the op allows for it."""

import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

import decodeops
from cases import BY_NAME, TYPICAL
from decodeops._library import destinations
from support import backends
from support.refusals import assert_refused
from support.registry import run, written
from support.tensors import BF16, Copier, Random, assert_same_bits, bits, storage_bytes, tensors_in

WRITERS = [case for case in TYPICAL if written(case.op)]
each_writer = pytest.mark.parametrize("case", WRITERS, ids=str)


def pairs(case):
    """Each written argument with each later one that holds tensors."""
    names = [name for name, value in case.args().items() if tensors_in(value)]
    ordered = written(case.op) + [name for name in names if name not in written(case.op)]
    return [(name, other) for i, name in enumerate(written(case.op)) for other in ordered[i + 1 :]]


def placed(args, first, second, shared_bytes):
    """Moves two arguments into one buffer, where the second starts near the end of the first."""
    a, b = (tensors_in(args[name])[0] for name in (first, second))
    start = -a.nbytes % 16
    buffer = torch.zeros(start + a.nbytes + b.nbytes + 64, dtype=torch.uint8)

    def moved(name, tensor, offset):
        view = buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        bits(view).copy_(bits(tensor))
        return tree_map_only(torch.Tensor, lambda each: view if each is tensor else each, args[name])

    return args | {first: moved(first, a, start), second: moved(second, b, start + a.nbytes - shared_bytes)}


@each_writer
def test_tensors_that_overlap_in_part(backend, case):
    """An out form's results go through a copy if they overlap an input. Everything else is refused."""
    for name, other in pairs(case):
        args = placed(case.args(), name, other, shared_bytes=16)
        if name in destinations(case.op) and other not in destinations(case.op):
            expected = run(backend, case.op, {key: Copier("cpu")(value) for key, value in args.items()})
            assert_same_bits(run(backend, case.op, args), expected, f"with {other} in {name}")
        else:
            before = storage_bytes(tensors_in(args[name])[0]).clone()
            assert f"apart from {name}" in assert_refused(backend, case.op, args, other)
            assert torch.equal(storage_bytes(tensors_in(args[name])[0]), before)


@each_writer
def test_tensors_that_only_touch(backend, case):
    expected = run(backend, case.op, case.args())
    for name, other in pairs(case):
        if tensors_in(case.args()[name])[0].nbytes % 16 == 0:
            assert_same_bits(run(backend, case.op, placed(case.args(), name, other, 0)), expected)


@each_writer
def test_one_tensor_for_two_results(backend, case):
    for name, other in pairs(case):
        args = case.args()
        if other in written(case.op) and all(isinstance(args[each], torch.Tensor) for each in (name, other)):
            assert "apart from" in assert_refused(backend, case.op, args | {other: args[name]}, other)


@each_writer
def test_rows_that_run_into_each_other(backend, case):
    for name in written(case.op):
        args = case.args()
        tensor, *rest = tensors_in(args[name])
        if tensor.dim() > 1:
            dense = tensor.contiguous()
            sliding = dense.as_strided(dense.shape, (dense.stride(0) - 1, *dense.stride()[1:]))
            args[name] = sliding if isinstance(args[name], torch.Tensor) else [sliding, *rest]
            assert "free of elements that overlap" in assert_refused(backend, case.op, args, name)


def test_heads_of_one_projection(backend):
    args = BY_NAME["rope-typical"].args()
    fused = torch.cat([args["q"], args["k"]], dim=1)
    heads = args["q"].shape[1]
    assert_refused(backend, "rope", args | {"q": fused[:, :heads], "k": fused[:, heads - 1 :]}, "k")
    backend.rope(**args | {"q": fused[:, :heads], "k": fused[:, heads:]})
    assert_same_bits(fused, torch.cat(run(backend, "rope", args), dim=1))


def test_keys_that_are_their_own_values_need_one_cache(backend):
    cache, k, slots = torch.zeros(2, 4, 1, 8), Random().normal((2, 1, 8)), torch.tensor([1, 6])
    backend.append_kv(cache, cache, k, k, slots)
    assert_same_bits(cache.flatten(0, 1)[slots], k)
    args = {"k_cache": cache, "v_cache": cache, "k": k, "v": k, "slots": slots}
    for change in ({"v": -k}, {"k_scale": torch.tensor(2.0)}):
        assert_refused(backend, "append_kv", args | change, "v_cache must be apart from k_cache")


def test_a_pool_may_be_its_own_source_but_not_a_shifted_one(backend):
    pool, to, origin = Random().normal((4, 2, 1, 8), BF16), torch.tensor([1]), torch.tensor([6])
    backend.transfer_kv([pool], [pool.flatten(0, 1)], to, origin)
    assert_same_bits(pool[0, 1], pool[3, 0])
    slots = {"dst_slots": to, "src_slots": origin}
    assert_refused(backend, "transfer_kv", {"dst": [pool[1:]], "src": [pool], **slots}, "src[0]")
    assert_refused(backend, "transfer_kv", {"dst": [pool, pool], "src": [-pool, -pool], **slots}, "dst[1]")


@backends.on("reference")
def test_any_strides_are_judged_exactly(backend):
    choose, memory, places = random.Random(0), torch.zeros(400), torch.arange(400)
    verdicts = []
    for _ in range(3000):
        shape = [choose.randint(1, 3) for _ in range(3)]
        views = [(shape, [choose.randint(0, 30) for _ in shape], choose.randint(0, 30)) for _ in range(2)]
        covered = torch.cat([places.as_strided(*view).flatten() for view in views])
        try:
            decodeops.fused_add_rmsnorm(*(memory.as_strided(*view) for view in views), torch.ones(shape[-1]))
            verdicts.append(True)
        except RuntimeError as error:
            verdicts.append(not str(error).startswith("fused_add_rmsnorm: "))
        assert verdicts[-1] == (len(covered.unique()) == len(covered)), views
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
