"""Norms, activations, RoPE and drafts: known answers, bad indices, and what fusing must not change."""

import math

import pytest
import torch

from cases import BY_NAME, activation, norm, rope
from oracles import assert_right
from support import backends
from support.marks import each_float
from support.registry import run
from support.tensors import BF16, F16, F32, Copier, Random, assert_same_bits

each_width = pytest.mark.parametrize("width", [32, 20], ids=["by-vectors", "by-elements"])
BY_ROW = ("x", "residual", "q", "k", "v", "positions", "slots", "history", "seq_lens")


@backends.on_kernels
@pytest.mark.parametrize(
    "name",
    [
        "rmsnorm-f32-f32-weight",
        "fused_add_rmsnorm-f32-h111-add-one",
        "silu_and_mul-silu-f32-h264",
        "rope-f32-r32",
        "rope_append_kv-f32-r24",
        "find_candidate_draft-typical",
    ],
)
def test_a_row_does_not_feel_the_other_rows(backend, name):
    case = BY_NAME[name]
    batch = 5000 if backend.name == "cuda" else 20
    expected = run(backend, case.op, case.args(batch=batch))[0]
    for rows in ([batch - 1], [7, 0, 2]):
        args = {key: value[rows] if key in BY_ROW else value for key, value in case.args(batch=batch).items()}
        assert_same_bits(run(backend, case.op, args)[0], expected[rows])


@each_float
@pytest.mark.parametrize("columns", [111, 896])
def test_the_fused_norm_is_an_add_and_a_norm(backend, dtype, columns):
    args = norm.fused(Random(), columns=columns, dtype=dtype)
    total = args["x"] + args["residual"]
    assert_same_bits(run(backend, "fused_add_rmsnorm", args), (backend.rmsnorm(total, args["weight"]), total))


def test_gemmas_one_is_added_in_fp32(backend):
    out = backend.rmsnorm(torch.ones(8), torch.full((8,), 2**-12, dtype=BF16), 0.0, add_one=True)
    assert out.tolist() == pytest.approx([1 + 2**-12] * 8, rel=1e-6)


@pytest.mark.parametrize(("op", "make"), norm.MAKERS.items(), ids=norm.MAKERS)
@pytest.mark.parametrize("columns", [111, 520])
def test_a_row_that_is_not_finite_spoils_only_itself(backend, op, make, columns):
    args = make(Random(), columns=columns)
    args["x"][0, -1], args["x"][2, 0] = math.nan, math.inf
    out = assert_right(backend, op, args)[0]
    assert out.isnan().sum(dim=1).tolist() == [columns, 0, 1]


@pytest.mark.parametrize(("op", "options"), activation.FUNCTIONS.values(), ids=activation.FUNCTIONS)
def test_activations_far_from_zero(backend, op, options):
    gate = torch.tensor([-3e38, -1e20, -200, 0, 200, 1e20, 3e38, math.inf])
    (out,) = run(backend, op, {"x": torch.cat([gate, torch.ones(8)]), **options})
    assert torch.equal(out, gate.relu())


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 2, 1, 4]), (True, [-2, 1, 3, 4])])
def test_a_quarter_turn_of_the_first_pair(backend, interleaved, expected):
    q = torch.arange(1.0, 9).view(1, 1, 8)
    backend.rope(q, None, torch.tensor([[0.0, 1, 1, 0]]), torch.tensor([0]), interleaved=interleaved)
    assert q.flatten().tolist() == [*expected, 5, 6, 7, 8]


@each_float
def test_far_positions_keep_their_precision(backend, dtype):
    positions = torch.tensor([2049, 131071])
    exact = rope.table(131072, 16)
    q = torch.tensor([1, 0], dtype=dtype).repeat_interleave(8).repeat(2, 1, 1)
    backend.rope(q, None, exact.float(), positions)
    assert_same_bits(q[:, 0], exact[positions].float().to(dtype))


@each_width
@pytest.mark.parametrize(("op", "make"), [("rope", rope.rope), ("rope_append_kv", rope.rope_append)])
def test_a_position_outside_the_table_gives_nan(backend, op, make, width):
    args = make(Random(), batch=6, width=width)
    args["positions"] = torch.tensor([-1, 49, 50, 0, 2**32 + 3, -(2**63)])
    q = assert_right(backend, op, args)[0]
    assert q[:, 0].isnan().sum(dim=1).tolist() == [width, 0, width, 0, width, width]
    args = make(Random(), width=width) | {"cos_sin": torch.empty(0, width)}
    assert run(backend, op, args)[0][..., :width].isnan().all()


def test_q_is_turned_even_if_the_cache_has_no_pages(backend):
    args = rope.rope_append(Random())
    assert_right(backend, "rope_append_kv", args | {name: args[name][:0] for name in ("k_cache", "v_cache")})


def apart(ops, qkv, k_cache, v_cache, cos_sin, positions, slots):
    q, k, v = qkv.unflatten(1, (10, 64)).split([6, 2, 2], dim=1)
    ops.rope(q, k, cos_sin, positions)
    ops.append_kv(k_cache, v_cache, k, v, slots)


def together(ops, qkv, k_cache, v_cache, cos_sin, positions, slots):
    q, k, v = qkv.unflatten(1, (10, 64)).split([6, 2, 2], dim=1)
    ops.rope_append_kv(q, k_cache, v_cache, k, v, cos_sin, positions, slots)


@each_width
@pytest.mark.parametrize("step", [apart, together])
def test_rope_on_slices_of_a_fused_qkv_buffer(backend, step, width):
    """Both ways give the bits of contiguous, eager calls, and write nothing else."""
    args = rope.rope_append(Random(), width=width, dtype=F16 if width == 20 else F32)
    q, k, v, *rest = (
        args[name] for name in ("q", "k", "v", "k_cache", "v_cache", "cos_sin", "positions", "slots")
    )
    original = Copier("cpu")([torch.cat([q, k, v], dim=1).flatten(1), *rest])

    turned_k = k.clone()
    backend.rope(q, turned_k, args["cos_sin"], args["positions"])
    backend.append_kv(args["k_cache"], args["v_cache"], turned_k, v, args["slots"])
    expected = torch.cat([q, turned_k if step is apart else k, v], dim=1).flatten(1), *rest

    def eager(*tensors):
        step(backend.ops, *tensors)

    torch.compiler.reset()
    compiled = (
        [] if backend.name == "emulator" else [torch.compile(eager, fullgraph=True, backend="aot_eager")]
    )
    for function in (eager, *compiled):
        copies = Copier("cpu")(original)
        backend.call(function, *copies)
        assert_same_bits(copies, expected)


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3], [4, 5, 6, 7, 8]),
        ([1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3], [5, 1, 2, 3, -1]),
        ([7, 7, 7, 7], [7, -1, -1, -1, -1]),
        ([7, 7, 7], [-1] * 5),
        ([9, 2, 3, 4, 1, 2, 3], [-1] * 5),
        ([1, 2, 3 + 2**32, 4, 1, 2, 3], [-1] * 5),
        ([1, 2, 3, 2**32 + 4, -7, 1, 2, 3], [-1, -1, 1, 2, 3]),
    ],
    ids=["long", "latest", "overlapping", "only-itself", "near-miss", "high-bits", "no-ids"],
)
def test_known_drafts(backend, tokens, draft):
    history = torch.tensor([tokens + tokens])  # What lies past the length would match
    assert backend.find_candidate_draft(history, torch.tensor([len(tokens)])).tolist() == [draft]


def test_a_length_outside_the_row_gives_no_draft(backend):
    lengths = torch.tensor([-1, 11, 10, 2**32 + 10, -(2**63)])
    drafts = backend.find_candidate_draft(torch.full((5, 10), 7), lengths, max_draft=1)
    assert drafts.flatten().tolist() == [-1, -1, 7, -1, -1]
