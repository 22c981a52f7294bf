"""`rope_paged_decode`: what fusing must not change, bad indices, refusals, and planted faults."""

import pytest
import torch

from cases.rope_decode import step
from oracles import assert_right, expectations
from support.marks import each_far_index
from support.planted import assert_caught
from support.refusals import assert_refused
from support.tensors import BF16, E4M3, E5M2, F16, F32, Copier, Random, assert_same_bits

OP, LENGTHS = "rope_paged_decode", [40, 300, 16]


@pytest.mark.parametrize(("dtype", "cache"), [(BF16, BF16), (F16, E4M3)], ids=str)
def test_it_is_rope_append_kv_and_then_attention(backend, dtype, cache):
    args = step(Random(), LENGTHS, dtype=dtype, cache=cache, norms="qk", scales="head", window=100)
    separate = Copier("cpu")(args)
    table = {name: separate.pop(name) for name in ("kv_indptr", "kv_indices", "window")}
    table["seq_lens"] = separate.pop("cache_lens") + 1
    del separate["out"]
    backend.rope_append_kv(**separate)
    shared = {name: separate[name] for name in ("q", "k_cache", "v_cache", "k_scale", "v_scale")}

    backend.rope_paged_decode(**args)
    expectations("gqa_paged_decode", shared | table)[0].check(args["out"])
    assert_same_bits((args["k_cache"], args["v_cache"]), (shared["k_cache"], shared["v_cache"]))


@each_far_index
@pytest.mark.parametrize("name", ["positions", "cache_lens", "kv_indices"])
def test_a_bad_index_spoils_its_own_row(backend, name, index, value):
    args = step(Random(), LENGTHS)
    args[name] = args[name].to(index)
    args[name][1] = value
    out, _, _ = assert_right(backend, OP, args)
    assert out[1].isnan().all()
    assert out[::2].isfinite().all()


@each_far_index
def test_a_token_without_a_slot_still_sees_itself(backend, index, value):
    args = step(Random(), [0, 0], heads=(2, 2))
    before = args["k_cache"].clone(), args["v_cache"].clone()
    out, *caches = assert_right(backend, OP, args | {"slots": torch.full((2,), value, dtype=index)})
    assert torch.equal(out, args["v"])
    assert_same_bits(tuple(caches), before)


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"head_size": 144}, "q"),
        ({"dtype": F32}, "q"),
        ({"cache": E5M2}, "k_cache"),
        ({"rotary": 24}, "cos_sin"),
    ],
    ids=str,
)
def test_what_only_the_separate_ops_take_is_refused(backend, parameters, name):
    assert_refused(backend, OP, step(Random(), [5], **parameters), name)


@pytest.mark.parametrize("cache", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("name", ["cache_lens", "positions", "k", "v", "q_norm"])
def test_a_fault_is_caught(cache, name):
    args = step(Random(), [40, 60], cache=cache, norms="qk", sm_scale=0.03)
    assert_caught(
        OP, args, {name: args[name].roll(1, -1) if args[name].is_floating_point() else args[name] - 1}
    )
