"""Contract, point 5: the same inputs give the same bits, and under batch_invariant so do the same rows."""

import pytest
import torch

import decodeops
from cases import BY_NAME, TYPICAL, attention_inputs, gemv
from support.registry import run
from support.tensors import BF16, E4M3, F16, F32, Copier, Random, assert_same_bits, bits

SETTINGS = {
    "bf16": {"dtype": BF16, "heads": (4, 1), "head_size": 128},
    "f32": {"dtype": F32, "heads": (4, 1)},
    "e4m3": {"dtype": BF16, "cache": E4M3, "heads": (4, 2), "scales": "head"},
    "d256": {"dtype": F16, "heads": (2, 1), "head_size": 256},
    "d512": {"dtype": BF16, "heads": (2, 1), "head_size": 512},
    "options": {"dtype": F16, "heads": (4, 1), "window": 515, "soft_cap": 9.0, "sinks": True, "alibi": True},
}
each_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_a_second_call_gives_the_same_bits(backend, case):
    assert_same_bits(run(backend, case.op, case.args()), run(backend, case.op, case.args()))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("gemv_int4", lambda: gemv.int4(Random(), n=512, k=8192)),
        ("gemv_int4", lambda: gemv.int4(Random(), n=512, k=8192, batch=16, dtype=F32)),
        ("fp4_gemv", lambda: gemv.fp4(Random(), n=512, k=8192, out_dtype=F32)),
        ("gqa_paged_decode", BY_NAME["gqa_paged_decode-trace64"].args),
    ],
    ids=["int4", "int4-f32", "fp4", "attention"],
)
def test_a_hundred_calls_give_one_bit_pattern(op, make):
    args = Copier("cuda")(make())
    for results in zip(*(run(decodeops, op, args) for _ in range(100)), strict=True):
        assert bits(torch.stack(results)).eq(bits(results[0])).all()


def select(args, requests):
    """The call of a block table's `requests` alone, in that order."""
    return args | {name: args[name][requests] for name in ("q", "kv_indices", "seq_lens")}


@each_setting
def test_a_request_does_not_feel_the_rest_of_the_batch(backend, setting):
    args = attention_inputs.decode(Random(), [1100, 3, 0, 530, 200], batch_invariant=True, **setting)
    out, lse = backend.gqa_paged_decode(**args)
    for requests in ([0], [4], [3, 1, 0], [1] * 40 + [3, 4]):
        assert_same_bits(backend.gqa_paged_decode(**select(args, requests)), (out[requests], lse[requests]))


@each_setting
def test_a_request_does_not_feel_its_table(backend, setting):
    args = attention_inputs.decode(Random(), [1100], batch_invariant=True, **setting)
    expected = backend.gqa_paged_decode(**args)
    pages = args["kv_indices"][0]

    wide = torch.nn.functional.pad(args["kv_indices"], (0, 8192), value=-1)
    assert_same_bits(backend.gqa_paged_decode(**args | {"kv_indices": wide}), expected)
    flat = {"kv_indptr": torch.tensor([0, len(pages)]), "kv_indices": pages.long()}
    assert_same_bits(backend.gqa_paged_decode(**args | flat), expected)

    k, v = (args.pop(name)[pages].flatten(0, 1)[None] for name in ("k_cache", "v_cache"))
    del args["kv_indptr"], args["kv_indices"]
    assert_same_bits(backend.flash_decode(k=k, v=v, **args), expected)


@each_setting
@pytest.mark.parametrize(("length", "count"), [(20, 16), (515, 4), (1028, 7), (530, 70)])
def test_a_token_does_not_feel_its_fellow_queries(backend, setting, length, count):
    """Verifying a draft gives the bits that decoding it token by token would, across a chunk's edge too."""
    args = attention_inputs.decode(Random(), [length], q_lens=[count], batch_invariant=True, **setting)
    one_by_one = args | {
        "q_indptr": None,
        "max_q_len": 1,
        "kv_indices": args["kv_indices"].expand(count, -1),
        "seq_lens": torch.arange(length - count, length) + 1,
    }
    assert_same_bits(backend.gqa_paged_decode(**args), backend.gqa_paged_decode(**one_by_one))


PRODUCTS = {
    "bf16": ("gemv", {"bias": BF16}),
    "f16-to-f32": ("gemv", {"dtype": F16, "out_dtype": F32}),
    "int4": ("gemv_int4", {"bias": F32}),
    "int4-f16-zeros": ("gemv_int4", {"dtype": F16, "zeros": 8, "perm": torch.int32}),
    "int4-f32-g32": ("gemv_int4", {"dtype": F32, "zeros": 8, "group": 32}),
    "fp4": ("fp4_gemv", {"alpha": (), "bias": BF16}),
    "fp4-f32": ("fp4_gemv", {"dtype": F32}),
    "fp4-fp4": ("fp4_gemv", {"dtype": gemv.FP4, "out_dtype": F32}),
}
MAX_ROWS = 600


@pytest.mark.parametrize(("op", "setting"), PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("split", [False, True], ids=["whole-k", "split-k"])
def test_a_row_does_not_feel_the_other_rows(backend, op, setting, split):
    """On a GPU, every number of rows. Elsewhere, those at the edges of a kernel, a tile or a pass."""
    if backend.name == "cuda":
        n, k, counts = 1000, 4128 if split else 160, range(1, MAX_ROWS)
    else:
        n, k, counts = 5, 2080 if split else 160, (1, 6, 16, 17, 33, 65, 129, 171, 513)
    random = Random(device=backend.device)
    args = gemv.MAKERS[op](random, n=n, k=k, batch=MAX_ROWS, batch_invariant=True, **setting)
    (expected,) = run(backend, op, args)
    for count in counts:
        rows = random.permutation(MAX_ROWS)[:count]  # So each lands in a new position
        chosen = {name: args[name][rows] for name in ("x", "x_scales") if name in args}
        assert_same_bits(run(backend, op, args | chosen), expected[rows], f"with {count} rows")
