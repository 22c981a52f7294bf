"""lightning_attention_decode: its meaning, slots, special values and refusals."""

import math

import pytest
import torch

import decodeops
from cases.lightning import step
from oracles import assert_right, expectations
from support import backends
from support.marks import each_far_index, each_float
from support.memory import bytes_allocated
from support.planted import assert_caught
from support.refusals import assert_refused, broadcast, changed, gapped, to, zeros
from support.registry import run
from support.tensors import BF16, F16, F32, Copier, Random, assert_same_bits, embedded

OP = "lightning_attention_decode"


def test_steps_add_up_to_causal_attention_with_decay(backend):
    random, length, slopes = Random(), 12, torch.tensor([0.0, 0.05, 1.0])
    q, k, v = (random.normal((length, 1, 3, size)) for size in (16, 16, 24))
    out, state = torch.empty_like(v), torch.zeros(1, 3, 16, 24)
    for t in range(length):
        backend.lightning_attention_decode(out[t], state, q[t], k[t], v[t], slopes)

    distance = torch.arange(length)[:, None] - torch.arange(length)
    decays = torch.exp(-slopes.double()[:, None, None] * distance).tril()
    scores = torch.einsum("tbhd,sbhd->hts", q.double(), k.double()) * decays
    expected = torch.einsum("hts,sbhe->tbhe", scores, v.double())
    torch.testing.assert_close(out, expected.float(), rtol=1e-5, atol=1e-4)


def test_in_place_or_not_gives_the_same_bits(backend):
    apart, together, both_names = (step(Random()) for _ in range(3))
    expected = run(backend, OP, apart | {"past_state": apart["state"], "state": apart["state"] * 0})
    assert_same_bits(run(backend, OP, together), expected)
    assert_same_bits(run(backend, OP, both_names | {"past_state": both_names["state"]}), expected)


def test_a_request_does_not_feel_the_batch_or_its_slot(backend):
    """Alone it is cut into narrow strips, and in this batch into wide ones."""
    batch = 200 if backend.name == "cuda" else 12
    args = step(Random(), batch=batch, sizes=(104, 128), dtype=F32, slots=torch.int64)
    alone = {name: args[name][3:4].clone() for name in ("out", "q", "k", "v")}
    alone |= {"state": args["state"][args["slots"][3:4]], "slopes": args["slopes"]}
    out, state = run(backend, OP, args)
    assert_same_bits(run(backend, OP, alone), (out[3:4], state[args["slots"][3:4]]))


@each_far_index
@pytest.mark.parametrize("in_place", [True, False])
def test_a_bad_slot_spoils_its_own_output_and_no_state(backend, index, value, in_place):
    args = step(Random(), batch=4, slots=index, in_place=in_place)
    args["slots"][1], args["slots"][3] = value, len(args["state"])
    untouched = [slot for slot in range(len(args["state"])) if slot not in args["slots"].tolist()]
    before = args["state"][untouched]
    out, state = assert_right(backend, OP, args)
    assert out[1::2].isnan().all()
    assert out[::2].isfinite().all()
    assert_same_bits(state[untouched], before)


def test_an_empty_pool_has_no_slot(backend):
    args = step(Random(), slots=torch.int32)
    out, _ = run(backend, OP, args | {"state": args["state"][:0]})
    assert out.isnan().all()


def test_slopes_from_growth_to_forgetting(backend):
    args = step(Random(), heads=5, dtype=F32) | {"slopes": torch.tensor([-2, 0, 1e-8, 200, math.inf])}
    _, state = assert_right(backend, OP, args)
    assert torch.equal(state[:, 3:], args["k"][:, 3:, :, None] * args["v"][:, 3:, None])


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("name", "spoiled"), [("q", 72), ("k", 72), ("v", 1), ("state", 1)])
def test_nan_and_infinity_reach_only_what_depends_on_them(backend, name, spoiled, value):
    args = step(Random())
    args[name].view(3, 2, -1)[1, 1, 5] = value
    out, _ = assert_right(backend, OP, args)
    assert (~out.isfinite()).sum() == (~out[1, 1].isfinite()).sum() == spoiled


def test_products_beyond_fp16_stay_finite_in_the_state(backend):
    args = step(Random(), dtype=F16)
    for name, value in [("q", 2**-14), ("k", 1000), ("v", 1000)]:
        args[name].fill_(value)
    assert all(result.isfinite().all() for result in assert_right(backend, OP, args))


def test_slices_of_a_fused_buffer_and_a_result_in_place_of_v(backend):
    args = step(Random(), sizes=(64, 64))
    q, k, v = torch.cat([args[name] for name in "qkv"], dim=2).chunk(3, dim=2)
    fused = args | {"q": q, "k": k, "v": v, "out": v, "state": args["state"].clone()}
    assert_same_bits(run(backend, OP, fused), run(backend, OP, args))


@each_float
def test_faults_are_caught(dtype):
    def args():
        return step(Random(), sizes=(512, 32), dtype=dtype)

    assert_caught(OP, args(), {"q": args()["q"].index_fill(2, torch.tensor(-1), 0)})
    assert_caught(OP, args(), {"slopes": args()["slopes"].half()}, result=1)
    assert_caught(OP, args(), {"past_state": args()["state"].half().float()}, result=1)


@backends.on_kernels
def test_a_strided_state_is_not_copied(backend):
    args = Copier(backend.device)(step(Random(), slots=torch.int32))
    args["state"] = embedded(args["state"])
    assert bytes_allocated(backend.device, lambda: run(backend, OP, args)) == 0


@backends.on_public_ops
def test_a_compiled_step_does_not_copy_the_pool(backend):
    args = step(Random(), batch=1, slots=torch.int32)
    args = Copier(backend.device)(args | {"state": args["state"].repeat(100, 1, 1, 1)})
    compiled = torch.compile(decodeops.lightning_attention_decode, fullgraph=True)
    compiled(**args)
    expected = expectations(OP, args)
    assert bytes_allocated(backend.device, lambda: compiled(**args)) < args["state"].nbytes / 16
    expected[1].check(args["state"])


REFUSALS = {
    "key-size-12": ("q", {"q": zeros(3, 2, 12)}),
    "value-size-520": ("v", {"v": zeros(3, 2, 520)}),
    "grouped-heads": ("k", {"k": zeros(3, 1, 40)}),
    "f16-v-under-bf16": ("v", {"v": to(F16)}),
    "f32-out-under-bf16": ("out", {"out": to(F32)}),
    "broadcast-out": ("out", {"out": broadcast}),
    "16-bit-state": ("state", {"state": to(BF16)}),
    "pool-without-slots": ("state", {"slots": lambda slots: None}),
    "broadcast-state": ("state", {"state": broadcast}),
    "gapped-past-state": ("past_state", {"past_state": gapped}),
}


@pytest.mark.parametrize(("argument", "changes"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, argument, changes):
    args = step(Random(), slots=torch.int32, in_place=False)
    args = changed(args, changes)
    assert_refused(backend, OP, args, f"{argument} must be")


@pytest.mark.parametrize("name", "qk")
def test_out_may_not_replace_what_other_blocks_read(backend, name):
    args = step(Random(), sizes=(64, 64))
    assert_refused(backend, OP, args | {"out": args[name]}, f"{name} must be apart from out")
