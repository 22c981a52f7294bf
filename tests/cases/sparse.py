"""Cases of the sparse family. Groups, blocks and tiles hold 64, and a warp reads 32 choices at once."""

from itertools import accumulate, product

import torch

from cases.case import Case
from decodeops import reference
from support.tensors import BF16, F16, F32, poisoned, short_name

LISTS = ("block_count", "block_offset", "column_count", "column_index")


def pattern(random, lengths, heads=2, verticals=40, slashes=3, causal=True, counts=False, index=torch.int32):
    """`lengths` has a pair (q_len, kv_len) for each request. Choices may repeat, or miss all keys."""
    q_lens, kv_lens = torch.tensor(lengths, dtype=index, device=random.device).view(-1, 2).T.contiguous()

    def choices(count, limits):
        shares = random.uniform((len(lengths), heads, count))
        return (shares * (limits[:, None, None] + 8)).to(index).sort().values

    args = {
        "verticals": choices(verticals, kv_lens),
        "slashes": choices(slashes, kv_lens if causal else kv_lens + q_lens).flip(2),
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "max_q_len": max((q_len for q_len, _ in lengths), default=0),
        "causal": causal,
    }
    args["slashes"][:, ::2, -1:] = 0  # Every other head has the main diagonal
    if counts:
        args["vertical_counts"] = random.integers((heads,), 0, verticals + 1, index)
        args["slash_counts"] = random.integers((heads,), 0, slashes + 1, index)
    return args


def typical_pattern(random, batch=4):
    return pattern(
        random, [(130 - request, 300 + request) for request in range(batch)], 3, 70, 5, counts=True
    )


def attention(
    random, lengths, heads=(2, 1), head_size=64, dtype=BF16, packed=False, alibi=None, causal=True,
    verticals=40, slashes=3, index=torch.int32, **options,
):  # fmt: skip
    """List entries past their count are -1. Packed keys start and end with a token of NaN that none owns."""
    choices = pattern(random, lengths, heads[0], verticals, slashes, causal)
    lists = [tensor.to(index) for tensor in reference.vertical_slash_indices(**choices)]
    for count, entries in (lists[:2], lists[2:]):
        entries[torch.arange(entries.shape[3], device=random.device) >= count[..., None]] = -1
    args = dict(zip(LISTS, lists, strict=True)) | options | {"causal": causal}

    q_lens, kv_lens = [q_len for q_len, _ in lengths], [kv_len for _, kv_len in lengths]
    if packed:
        q_tokens, kv_tokens = [sum(q_lens)], [sum(kv_lens) + 2]
        for name, ends in ("q_indptr", accumulate([0, *q_lens])), ("kv_indptr", accumulate([1, *kv_lens])):
            args[name] = torch.tensor(list(ends), dtype=index, device=random.device)
    else:
        q_tokens, kv_tokens = [len(lengths), q_lens[0]], [len(lengths), kv_lens[0]]
    args["q"] = random.normal((*q_tokens, heads[0], head_size), dtype)
    for name in "kv":
        args[name] = random.normal((*kv_tokens, heads[1], head_size), dtype)
        if packed:
            args[name][[0, -1]] = torch.nan
    if alibi:
        shape = (heads[0],) if alibi == "head" else (len(lengths), heads[0])
        args["alibi_slopes"] = random.uniform(shape, 0, 0.05)
    return args


def typical_attention(random, batch=2):
    """Small, since the generic tests run it a hundred times on the emulator."""
    lengths = [(3, 70), (2, 9), *[(request % 4 == 0, 2) for request in range(batch - 2)]]
    return attention(random, lengths, (2, 2), 16, packed=True, alibi="head", verticals=5, soft_cap=20.0)


def with_destinations(random, inputs=attention, lse=True, **parameters):
    args = inputs(random, **parameters)
    out = poisoned(args["q"].shape, args["q"].dtype, args["q"].device)
    return {"out": out, "lse": poisoned(out.shape[:-1], F32, out.device) if lse else None} | args


def indices_cases():
    def case(name, make=pattern, **parameters):
        return Case("vertical_slash_indices", name, make, **parameters)

    ragged = [(700, 700), (65, 900), (200, 70), (0, 5), (64, 0), (1, 1)]
    for causal, counts, bits in product((True, False), (False, True), (32, 64)):
        name = f"{'causal' if causal else 'chunk'}{'-counts' * counts}-int{bits}"
        options = {"causal": causal, "counts": counts, "index": getattr(torch, f"int{bits}")}
        yield case(name, lengths=ragged, heads=3, slashes=9, sanitize=counts, **options)
    for count in (0, 1, 32, 33, 100):
        yield case(f"{count}-verticals", lengths=ragged[:2], verticals=count)
        yield case(f"{count}-slashes", lengths=[(130, 9000)], slashes=count, verticals=300)
    yield case("typical", typical_pattern)
    yield case("empty", lengths=[])
    yield case("no-queries", lengths=[(0, 9)])
    yield case("2-to-the-30-keys", lengths=[(70, 2**30)], slashes=40)
    yield case("16k", lengths=[(16384, 16384)], verticals=1000, slashes=300, large=True)


def attention_cases():
    def case(name, make=attention, **parameters):
        return Case("sparse_attention", name, make, **parameters)

    for dtype, head_size in product((F16, BF16), (64, 128)):
        shape = {"dtype": dtype, "head_size": head_size}
        name = f"{short_name(dtype)}-d{head_size}"
        yield case(name, lengths=[(70, 333)], heads=(1, 1), verticals=150, sanitize=True, **shape)
        ragged = [(2500, 2500), (1, 900), (700, 3000), (300, 100)]
        options = {"heads": (6, 2), "verticals": 300, "slashes": 20, "packed": True, "large": True} | shape
        yield case(f"{name}-ragged", lengths=ragged, **options)
        yield case(
            f"{name}-everything", lengths=ragged, causal=False, alibi="request", soft_cap=5.0, **options
        )
    for head_size in (8, 72):
        yield case(f"d{head_size}", lengths=[(20, 100)], head_size=head_size)
    for q_len, kv_len in (1, 1), (63, 63), (64, 64), (65, 65), (130, 40), (5, 0):
        yield case(f"{q_len}-by-{kv_len}", lengths=[(q_len, kv_len)], heads=(1, 1))
    for columns in (64, 65):
        yield case(f"{columns}-verticals", lengths=[(9, 20000)], heads=(1, 1), verticals=columns, slashes=0)
    small = {"lengths": [(20, 150)] * 2, "slashes": 2}
    yield case("gqa", lengths=[(9, 60)], heads=(6, 2), slashes=1)
    yield case("no-verticals", verticals=0, **small)
    yield case("chunk", causal=False, alibi="head", **small)
    yield case("alibi", alibi="request", index=torch.int64, **small)
    yield case("soft-cap", soft_cap=2.0, dtype=F16, lse_base2=True, **small)
    yield case("negative-scale", sm_scale=-0.3, **small)
    yield case("packed", lengths=[(70, 70), (0, 9), (3, 0), (9, 140)], packed=True, sanitize=True)
    yield case("typical", typical_attention)
    yield case("empty", lengths=[], packed=True)
    yield case("no-queries", lengths=[(0, 9)])
    yield case("64k-keys", lengths=[(1000, 65536)], head_size=128, verticals=1000, slashes=40, large=True)

    def out_case(name, **parameters):
        return Case("sparse_attention_out", name, with_destinations, **parameters)

    yield out_case("typical", inputs=typical_attention)
    yield out_case("empty", lengths=[], packed=True)
    yield out_case("fixed", **small)
    yield out_case("no-lse", lengths=[(9, 60)], lse=False)


CASES = [*indices_cases(), *attention_cases()]
