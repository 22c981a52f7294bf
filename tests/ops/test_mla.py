"""Latent attention's specification, hard inputs, bad indices, refusals, invariance and graphs."""

import math

import pytest
import torch
import torch.nn.functional as F

import decodeops
from cases import BY_NAME
from cases.attention import dtypes_name
from cases.mla import DTYPES, OP, latent
from decodeops import reference
from decodeops.reference.mla import split_latent
from oracles import assert_matches, assert_right, assert_spoils, expectations
from support import backends
from support.graphs import capture
from support.marks import FAR_OUT, either_mode
from support.memory import bytes_allocated
from support.planted import assert_caught
from support.refusals import assert_refused, broadcast, changed, gapped, to, zeros
from support.registry import run
from support.tensors import BF16, E4M3, E5M2, F16, F32, Random, assert_same_bits, bits, short_name

CACHES = ("latent_cache", "rope_cache")
each_cache = pytest.mark.parametrize(("dtype", "cache"), DTYPES, ids=[dtypes_name(*pair) for pair in DTYPES])
each_operand = pytest.mark.parametrize("cache", [BF16, E4M3], ids=short_name)  # Multiplied as bf16 and fp16


def place_of(args, request, key):
    page_size = args["latent_cache"].shape[1]
    return args["kv_indices"][request, key // page_size], key % page_size


def test_it_is_multi_head_attention_with_the_projections_absorbed():
    random, heads, length = Random(), 3, 20
    shapes = [(heads, 128), (heads, 64), (length, 512), (length, 64), (heads, 128, 512), (heads, 128, 512)]
    q, q_rope, latents, ropes, to_keys, to_values = (random.normal(shape).double() / 4 for shape in shapes)

    keys = torch.cat([latents @ to_keys.mT, ropes.expand(heads, -1, -1)], dim=2)
    queries = torch.cat([q, q_rope], dim=1)[:, None]
    expected = F.scaled_dot_product_attention(queries, keys, latents @ to_values.mT)[:, 0]

    absorbed = torch.einsum("hd,hdc->hc", q, to_keys)
    table = torch.tensor([0, length]), torch.arange(length)
    out, _ = reference.mla_paged_decode(
        absorbed[None], q_rope[None], latents[:, None], ropes[:, None], *table, 192**-0.5
    )
    torch.testing.assert_close(torch.einsum("hc,hdc->hd", out[0], to_values), expected)


@each_cache
@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_a_dropped_key_or_column_is_caught(dtype, cache, result):
    args = latent(Random(), [100], dtype=dtype, cache=cache, sm_scale=0.02)
    assert_caught(OP, args, {"seq_lens": args["seq_lens"] - 1}, result)
    for name in ("q", "q_rope"):
        assert_caught(OP, args, {name: args[name].index_fill(2, torch.tensor(-1), 0)}, result)


@each_operand
@pytest.mark.parametrize("slope", [-0.5, 0.02, 0.06, 0.5])
@either_mode
def test_a_maximum_that_keeps_moving(backend, cache, slope, batch_invariant):
    """From a step to the next, logits fall, or rise by less than the kernel's headroom, or by more."""
    blocks = 1 if batch_invariant else 132 if backend.name == "cuda" else 12  # Each is to get 256 keys
    args = latent(
        Random(), [256 * blocks], heads=2, cache=cache, page_size=256, batch_invariant=batch_invariant
    )
    args["rope_cache"][..., 0] = torch.arange(256.0).to(cache)
    args["q"] /= 8
    args["q_rope"].zero_()[0, 0, 0] = slope / args["sm_scale"]
    assert_right(backend, OP, args)


@each_operand
@pytest.mark.parametrize("size", [2**-12, 30, 2**24])
def test_tiny_and_huge_logits(backend, cache, size):
    args = latent(Random(), [100], cache=cache)
    assert_right(backend, OP, args | {name: args[name] * size for name in ("q", "q_rope")})


@pytest.mark.parametrize("power", [-40, 40])
def test_bf16_queries_outside_the_range_of_fp16(backend, power):
    args = latent(Random(), [30], cache=E4M3, sm_scale=2.0**-power / 16)
    assert_right(backend, OP, args | {name: args[name] * 2.0**power for name in ("q", "q_rope")})


@pytest.mark.parametrize("cache", [E4M3, E5M2], ids=short_name)
def test_one_key_gives_back_every_fp8_code(backend, cache):
    codes = torch.arange(512).to(torch.uint8).view(cache).float().nan_to_num(0, 0, 0)
    args = latent(Random(), [1], cache=cache)
    args["latent_cache"][place_of(args, 0, 0)] = codes.to(cache)
    out, _ = assert_right(backend, OP, args)
    assert out.eq(codes).all()


@each_operand
@pytest.mark.parametrize("name", ["q", "q_rope", *CACHES])
def test_nan_in_a_live_input_reaches_its_rows_alone(backend, cache, name):
    args = latent(Random(), [9, 70], heads=4, cache=cache)
    args[name][(*(place_of(args, 1, 66) if name in CACHES else (1, 3)), 5)] = math.nan
    out, lse = assert_right(backend, OP, args)
    assert out[1, 3].isnan().all()
    assert lse.isnan().sum() == (4 if name in CACHES else 1)


def test_a_padding_row_is_empty_whatever_its_query(backend):
    args = latent(Random(), [5, 0], width=131072 // 16)
    args["q"][1] = math.nan
    out, lse = assert_right(backend, OP, args)
    assert out[1].eq(0).all()
    assert lse[1].eq(-math.inf).all()


def test_more_requests_than_a_block_lists_at_once(backend):
    """Only every 16th has a query token, so the others take their place in the list but no time."""
    q_lens = [int(request % 16 == 5) for request in range(500)]
    assert_right(backend, OP, latent(Random(), q_lens, heads=1, page_size=1, q_lens=q_lens))


@pytest.mark.parametrize("name", ["q", "q_rope"])
def test_the_output_may_overwrite_the_queries(backend, name):
    args = latent(Random(), [150, 5])
    expected, _ = backend.mla_paged_decode(**args)
    out = torch.zeros_like(expected)
    args[name] = out[..., : args[name].shape[2]].copy_(args[name])
    backend.mla_paged_decode_out(out, None, **args)
    assert_same_bits(out, expected)


@pytest.mark.parametrize(("index", "value"), FAR_OUT, ids=[str(value) for _, value in FAR_OUT])
@pytest.mark.parametrize("name", ["seq_lens", "kv_indices"])
def test_a_length_or_page_far_out_of_range(backend, name, index, value):
    args = latent(Random(), [3, 70], index=index)
    args[name][1 if name == "seq_lens" else (1, 4)] = value
    assert_spoils(backend, OP, args, [1])


@either_mode
def test_a_length_or_page_just_out_of_range(backend, batch_invariant):
    args = latent(Random(), [16, 16, 3], cache=E4M3, batch_invariant=batch_invariant)
    args["seq_lens"][1], args["kv_indices"][2] = 17, len(args["latent_cache"])
    assert_spoils(backend, OP, args, [1, 2])


def test_bad_ranges_of_pages_and_of_tokens(backend):
    args = latent(Random(), [20, 3], heads=2, table="flat", q_lens=[2, 2])
    assert_spoils(backend, OP, args | {"kv_indptr": torch.tensor([0, 2, 4])}, [2, 3])
    assert_spoils(backend, OP, args | {"q_indptr": torch.tensor([0, 1, 4])}, [1, 2, 3])


@backends.on_kernels
def test_pages_past_32_bit_offsets(backend, vast_memory):
    shape = (2**32 // (64 * 576) + 2, 64, 576)
    cache = vast_memory.view(BF16)[: math.prod(shape)].view(shape)
    pages = torch.tensor([[shape[0] // 2], [shape[0] - 1]], device=backend.device)
    rows = Random(device=backend.device).normal((2, 1, 576), BF16)
    cache[pages, 0] = rows
    out, _ = backend.mla_paged_decode(
        *split_latent(rows), *split_latent(cache), None, pages, 1.0, seq_lens=pages[:, 0].sign()
    )
    assert_same_bits(out, rows[..., :512])


REFUSALS = {
    "fp32": ("q", dict.fromkeys(("q", "q_rope", *CACHES), to(F32))),
    "e5m2-queries": ("q", dict.fromkeys(("q", "q_rope", *CACHES), to(E5M2))),
    "16-bit-cache-under-fp8": ("latent_cache", dict.fromkeys(("q", "q_rope"), to(E4M3))),
    "fp8-out": ("out", dict.fromkeys(("out", "q", "q_rope", *CACHES), to(E4M3))),
    "joined-queries": ("q", {"q": zeros(3, 16, 576)}),
    "no-heads": ("q", {"q": zeros(3, 0, 512), "q_rope": zeros(3, 0, 64)}),
    "mixed-queries": ("q_rope", {"q_rope": to(F16)}),
    "joined-cache": ("latent_cache", {"latent_cache": zeros(10, 16, 576)}),
    "other-16-bit-cache": ("latent_cache", dict.fromkeys(CACHES, to(F16))),
    "raw-bytes": ("latent_cache", dict.fromkeys(CACHES, to(torch.uint8))),
    "mixed-caches": ("rope_cache", {"latent_cache": to(E4M3)}),
    "gapped-ropes": ("rope_cache", {"rope_cache": gapped}),
    "no-lengths": ("seq_lens", {"seq_lens": None}),
    "infinite-scale": ("sm_scale", {"sm_scale": math.inf}),
    "two-scales": ("kv_scale", {"kv_scale": torch.ones(2)}),
    "queries-without-ranges": ("max_q_len", {"max_q_len": 2}),
    "broadcast-out": ("out", {"out": broadcast}),
}


@pytest.mark.parametrize(("argument", "changes"), REFUSALS.values(), ids=REFUSALS)
def test_refused(backend, argument, changes):
    args = BY_NAME[f"{OP}_out-no-lse"].args()
    args = changed(args, changes)
    assert_refused(backend, f"{OP}_out", args, f"{argument} must be")


@each_operand
def test_a_request_does_not_feel_the_batch_its_table_or_the_other_heads(backend, cache):
    heads = 128 if backend.name == "cuda" else 4
    args = latent(Random(), [530, 3, 70], heads=heads, cache=cache, batch_invariant=True)
    args["q"] *= 4  # So that rows raise their reference logits at different steps
    out, lse = backend.mla_paged_decode(**args)

    chosen = args | {name: args[name][[2, 0]] for name in ("q", "q_rope", "kv_indices", "seq_lens")}
    chosen["kv_indices"] = F.pad(chosen["kv_indices"], (0, 8192), value=-1)
    assert_same_bits(backend.mla_paged_decode(**chosen), (out[[2, 0]], lse[[2, 0]]))
    if backend.name == "reference":
        return  # Its products over several heads are torch's, which promises nothing
    for count in (1, 16, 32) if backend.name == "cuda" else (1,):
        fewer = args | {name: args[name][:, -count:] for name in ("q", "q_rope")}
        assert_same_bits(backend.mla_paged_decode(**fewer), (out[:, -count:], lse[:, -count:]))


@pytest.mark.parametrize(("length", "heads"), [(66, 16), (513, 2)])
def test_a_token_does_not_feel_its_fellow_queries(backend, length, heads):
    """Verifying a draft gives the bits that decoding it token by token would, across a chunk's edge too."""
    args = latent(Random(), [length], heads=heads, q_lens=[2], batch_invariant=True)
    args["q"] *= 4
    one_by_one = args | {
        "q_indptr": None,
        "max_q_len": 1,
        "kv_indices": args["kv_indices"].expand(2, -1),
        "seq_lens": torch.tensor([length - 1, length]),
    }
    assert_same_bits(backend.mla_paged_decode(**args), backend.mla_paged_decode(**one_by_one))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["trace64", "trace64-heads128", "trace64-heads128-e4m3"])
def test_a_hundred_calls_give_one_bit_pattern(name):
    args = BY_NAME[f"{OP}-{name}"].args()
    for results in zip(*(run(decodeops, OP, args) for _ in range(100)), strict=True):
        assert bits(torch.stack(results)).eq(bits(results[0])).all()


@pytest.mark.cuda
@either_mode
def test_a_graph_captured_at_length_1_serves_any_length(batch_invariant):
    args = latent(Random(device="cuda"), [32768], batch_invariant=batch_invariant)
    args["seq_lens"].fill_(1)
    graph, results = capture(lambda: run(decodeops, OP, args))
    for length in (257, 0, 32768):
        args["seq_lens"].fill_(length)
        graph.replay()
        assert_matches(results, expectations(OP, args))
        assert_same_bits(results, run(decodeops, OP, args))


@pytest.mark.cuda
def test_lengths_may_change_at_the_last_moment():
    """The kernel has started on the old ones by then, and gone round its ring."""
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    from support.late_write import late_copy
    from support.tensors import storage_bytes

    args = BY_NAME[f"{OP}-trace64-heads128"].args()
    expected = run(decodeops, OP, args)
    lengths = args["seq_lens"] // 2
    late_copy(storage_bytes(lengths), storage_bytes(args["seq_lens"]))
    assert_same_bits(run(decodeops, OP, args | {"seq_lens": lengths}), expected)


@pytest.mark.cuda
def test_scratch_does_not_grow_with_the_context():
    """The caches are strided, so a copy of one would show as well."""

    def scratch(length):
        args = latent(Random(device="cuda"), [length, 9])
        return bytes_allocated("cuda", lambda: run(decodeops, OP, args))

    assert 0 < scratch(2**17) <= scratch(2**10)
