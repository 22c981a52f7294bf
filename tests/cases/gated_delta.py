"""Cases of the gated delta rule. In a small batch, several blocks split each head."""

from itertools import accumulate

import torch

from cases.case import Case
from support.tensors import BF16, F16, F32, poisoned, short_name

TAPS = 4


def step(
    random,
    batch=3,
    heads=(2, 4),
    sizes=(40, 48),
    dtype=BF16,
    state_dtype=F32,
    weight_dtype=None,
    slots=None,
    drafts=0,
    by_column=False,
    bias=False,
    norm=True,
    gate="silu",
    channels_last=False,
):
    """`heads` and `sizes` are the keys' and the values'. `slots` is their dtype.

    With `drafts`, requests have up to that many tokens more. States that none of them reads are NaN.
    """
    (key_heads, value_heads), (key_size, value_size), device = heads, sizes, random.device
    channels, weight_dtype = 2 * key_heads * key_size + value_heads * value_size, weight_dtype or dtype
    width, slots = drafts + 1, slots or (torch.int32 if drafts else None)
    bounds = [0, *accumulate(width - request % width for request in range(batch))]
    pool, tokens = batch * width + 2 * bool(slots), bounds[-1]
    table = random.permutation(pool) if slots else torch.arange(pool, device=device)
    table, accepted = table[: batch * width].view(batch, width), random.integers((batch,), 1, width + 1)

    state = poisoned((pool, value_heads, value_size, key_size), state_dtype, device)
    state[table.gather(1, accepted[:, None] - 1)[:, 0]] = random.normal(
        (batch, *state.shape[1:]), state_dtype
    )
    conv_state = poisoned((pool, TAPS - 1 + drafts, channels), dtype, device).mT
    conv_state[table[:, 0]] = random.normal((batch, *conv_state.shape[1:]), dtype)
    decays = (value_heads, key_size) if by_column else (value_heads,)
    return {
        "out": poisoned((tokens, value_heads, value_size), dtype, device),
        "state": state,
        "conv_state": conv_state if channels_last else conv_state.contiguous(),
        "qkv": random.normal((tokens, channels), dtype),
        "conv_weight": random.uniform((channels, TAPS), -1, 1, weight_dtype),
        "a": random.normal((tokens, *decays), dtype),
        "b": random.normal((tokens, value_heads), dtype),
        "a_log": random.uniform((value_heads,), -4, 1),
        "dt_bias": random.normal(decays, weight_dtype),
        "conv_bias": random.normal((channels,), weight_dtype) if bias else None,
        "norm_weight": random.normal((value_size,), weight_dtype) if norm else None,
        "z": random.normal((tokens, value_heads, value_size), dtype) if gate else None,
        "activation": gate,
        "slots": (table if drafts else table[:, 0]).to(slots) if slots else None,
        "q_indptr": torch.tensor(bounds, dtype=slots, device=device) if drafts else None,
        "accepted": accepted.to(slots) if drafts else None,
    }


def case(name, **parameters):
    return Case("gated_delta_decode", name, step, **parameters)


def cases():
    for dtype, state_dtype in [(BF16, F32), (BF16, BF16), (F16, F32), (F16, F16), (F32, F32)]:
        name, dtypes = (
            f"{short_name(dtype)}-{short_name(state_dtype)}",
            {"dtype": dtype, "state_dtype": state_dtype},
        )
        yield case(name, **dtypes, sanitize=True)
        yield case(f"{name}-drafts", **dtypes, drafts=3, bias=True, channels_last=True)
    for sizes in [(8, 8), (8, 128), (128, 8), (72, 120), (64, 112), (96, 96), (128, 128)]:
        for state_dtype in (F32, BF16):
            name = f"k{sizes[0]}-v{sizes[1]}-{short_name(state_dtype)}"
            yield case(
                name, batch=2, heads=(1, 2), sizes=sizes, state_dtype=state_dtype, sanitize=sizes[0] > 96
            )
    for group in (1, 3, 4, 8, 9):  # The last is too large for a cluster
        yield case(
            f"group-{group}", batch=2, heads=(2, 2 * group), sizes=(16, 32), drafts=1, sanitize=group > 4
        )
    yield case("kimi", heads=(2, 2), sizes=(128, 128), by_column=True, gate="sigmoid", weight_dtype=F32)
    yield case("bare", norm=False, gate=None, slots=torch.int64)
    yield case("gate-only", norm=False, weight_dtype=F16)
    yield case("norm-only", gate=None, dtype=F32)
    yield case("16-tokens", batch=2, heads=(1, 2), drafts=15, dtype=F32, by_column=True)
    yield case("whole-heads", batch=13, sizes=(16, 128), drafts=1)  # Too many for the emulator to split
    yield case("typical", batch=4, sizes=(16, 32), slots=torch.int64, drafts=2, bias=True, by_column=True)
    yield case("empty", batch=0, slots=torch.int64)
    model = {"sizes": (128, 128), "slots": torch.int32, "channels_last": True, "large": True}
    for batch in (1, 12, 40):
        yield case(f"qwen-b{batch}", batch=batch, heads=(16, 32), **model)
    yield case("qwen-27b-drafts", batch=12, heads=(16, 48), drafts=3, state_dtype=BF16, **model)
    yield case("600-heads", batch=2, heads=(150, 300), sizes=(16, 128), large=True, sanitize=True)


CASES = list(cases())
