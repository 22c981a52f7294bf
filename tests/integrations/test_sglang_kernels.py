"""What the SGLang plugin puts in the place of the Triton and FlashInfer kernels. These need no SGLang."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import decodeops
from decodeops.integrations.sglang import flashinfer
from decodeops.integrations.sglang.drafts import DraftKernel
from decodeops.integrations.sglang.substitute import Declined, Query, with_kernel
from decodeops.integrations.sglang.triton import DecodeKernel
from support import backends
from support.tensors import BF16, E4M3, F16, Random, assert_same_bits

PREFIXES, DRAFTS = [2, 0, 37], 4


def call_as_sglang(stock, cache_dtype=BF16, v_size=16, **options):
    random = Random()
    q, k, v = (random.normal(shape, BF16) for shape in [(2, 4, 16), (9, 2, 16), (9, 2, v_size)])
    k, v, out = k.to(cache_dtype), v.to(cache_dtype), torch.zeros_like(q)
    indices = torch.tensor([0, 3, 7, 0]).int(), torch.tensor([4, 2, 8, 1, 3, 5, 7, 0, 0])
    DecodeKernel(stock, False)(q, k, v, out, *indices, None, None, None, 8, 0.3, 0.5, 2.0, **options)
    return out, (q, k[:, None], v[:, None], indices[0][:3], indices[1], 0.3)


def test_sglangs_scales_and_options_reach_the_op(fallbacks):
    sinks = torch.arange(4.0)
    out, arguments = call_as_sglang(None, E4M3, logit_cap=3.0, sinks=sinks, page_size=4, use_pdl=True)
    scales = {"k_scale": torch.tensor(0.5), "v_scale": torch.tensor(2.0)}
    assert_same_bits(out, decodeops.gqa_paged_decode(*arguments, soft_cap=3.0, sinks=sinks, **scales)[0])
    assert fallbacks() == []


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3])
def test_sglangs_latent_cache_is_one_head_of_keys_and_values(fallbacks, cache_dtype):
    random, slots = Random(), torch.tensor([4, 2, 8, 1, 3, 5, 7, 0, 0])
    q, keys = random.normal((2, 3, 576), BF16), random.normal((9, 1, 576), cache_dtype)
    out, starts = q.new_zeros(2, 3, 512), torch.tensor([0, 3, 7, 0]).int()
    arguments = q, keys, keys[..., :512], out, starts, slots, None, None, None, 8, 0.05, 0.5, 2.0
    DecodeKernel(None, False)(*arguments, has_mla=True, page_size=1)
    for row, own in enumerate(slots[:7].split([3, 4])):
        cached = keys.float()[own, 0]
        expected = (q[row].float() @ cached.T * 0.05 * 0.5).softmax(dim=1) @ cached[:, :512] * 2
        torch.testing.assert_close(out[row].float(), expected, rtol=2**-8, atol=1e-5)
    assert fallbacks() == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"has_mla": True}, "keys of [2, 16]"),
        ({"has_mla": True, "logit_cap": 1.0}, "MLA with a soft cap"),
        ({"xai_temperature_len": 1024}, "xai_temperature_len"),
        ({"of_a_later_release": torch.zeros(2)}, "of_a_later_release"),
        ({"v_size": 8}, "values of [2, 8]"),
        ({"cache_dtype": F16}, "torch.float16 cache"),
    ],
)
def test_sglang_keeps_the_calls_that_we_cannot_take(fallbacks, options, reason):
    calls = []
    for _ in range(2):
        out, _ = call_as_sglang(lambda *arguments, **_: calls.append(arguments[-3:]), **options)
    assert calls == [(0.3, 0.5, 2.0)] * 2 and not out.any()
    (line,) = fallbacks()
    assert reason in line


def tree_masks(random, prefixes, kind):
    """A request's is [drafts, prefix + drafts]."""
    among = torch.ones(len(prefixes), DRAFTS, DRAFTS, dtype=torch.bool)
    among = among if kind == "all" else among.tril()
    if kind == "tree":
        among = among & (random.normal(among.shape) > 0) | torch.eye(DRAFTS, dtype=torch.bool)
    return [torch.cat([own.new_ones(DRAFTS, n), own], dim=1) for own, n in zip(among, prefixes, strict=True)]


def verification(random, masks, kind="tree", cache_dtype=BF16, has_mla=False):
    """The positional arguments of SGLang's call."""
    prefixes, tokens = torch.tensor([mask.shape[1] - DRAFTS for mask in masks]), len(masks) * DRAFTS
    heads, size = (1, 576) if has_mla else (2, 16)
    q, k, v = random.normal((tokens, 4 + 2 * heads, size), BF16).split([4, heads, heads], dim=1)
    k_buffer, v_buffer = random.normal((2, 64, heads, size), cache_dtype)
    if has_mla:
        v, v_buffer = k[..., :512].contiguous(), k_buffer[..., :512]

    def starts(lengths):
        return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])

    flat = torch.cat([mask.flatten() for mask in masks]).byte() if kind == "tree" else None
    return [
        *(q, k.contiguous(), v.contiguous(), q.new_zeros(tokens, 4, v.shape[2]), k_buffer, v_buffer),
        *(torch.arange(len(masks) + 1) * DRAFTS, starts(prefixes).int(), random.permutation(64)),
        *(flat, kind != "all", starts(DRAFTS * (prefixes + DRAFTS)), DRAFTS, 0.5, 2.0, size**-0.5),
    ]


def assert_verified(arguments, masks, logit_cap=None, sinks=None):
    q, k, v, out, k_buffer, v_buffer = (tensor.double() for tensor in arguments[:6])
    (kv_indptr, kv_indices), (k_scale, v_scale, sm_scale) = arguments[7:9], arguments[-3:]
    for request, mask in enumerate(masks):
        own = slice(request * DRAFTS, (request + 1) * DRAFTS)
        slots = kv_indices[kv_indptr[request] : kv_indptr[request + 1]]
        keys, values = (
            torch.cat([cache[slots] * scale, new[own]]).repeat_interleave(4 // new.shape[1], dim=1)
            for cache, scale, new in [(k_buffer, k_scale, k), (v_buffer, v_scale, v)]
        )
        logits = torch.einsum("thd,shd->hts", q[own], keys) * sm_scale
        logits = (logit_cap * (logits / logit_cap).tanh() if logit_cap else logits).where(mask, -torch.inf)
        totals = logits.exp().sum(dim=2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        expected, terms = (
            torch.einsum("hts,shd->thd", logits.exp() / totals, each) for each in (values, values.abs())
        )
        # Three roundings: of the numerators, of each part, and of their merge.
        assert ((out[own] - expected).abs() <= 3 * 2**-8 * terms).all()


@backends.on_public_ops
@pytest.mark.parametrize("kind", ["tree", "causal", "all"])
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3])
@pytest.mark.parametrize("has_mla", [False, True])
def test_drafts_see_the_prefix_and_their_mask(backend, fallbacks, kind, cache_dtype, has_mla):
    random, options = Random(), {} if has_mla else {"logit_cap": 3.0, "sinks": torch.arange(4.0)}
    masks = tree_masks(random, PREFIXES, kind)
    arguments = verification(random, masks, kind, cache_dtype, has_mla)
    backend.call(DraftKernel(None, has_mla), *arguments, page_size=1, sliding_window_size=-1, **options)
    assert_verified(arguments, masks, **options)
    assert fallbacks() == []


def test_each_pass_has_its_own_masks():
    random, kernel = Random(), DraftKernel(None, False)
    layers = random.normal((3, 2, 64, 2, 16), BF16)
    for prefixes in [PREFIXES, [5, 6, 7], [9], [1]]:
        masks = tree_masks(random, prefixes, "tree")
        for caches in [*layers, layers[-1]]:  # Some models' layers share a cache
            arguments = verification(random, masks)
            arguments[4:6] = caches
            kernel(*arguments)
            assert_verified(arguments, masks)


@pytest.mark.parametrize(
    ("drafts", "options", "reason"),
    [
        (129, {}, "more than 128"),
        (5, {}, "differ in length"),
        (DRAFTS, {"sliding_window_size": 8}, "sliding window"),
        (DRAFTS, {"skip_prefix_custom_mask": False}, "over the prefix"),
        (DRAFTS, {"lse_extend": torch.zeros(1)}, "lse_extend"),
    ],
)
def test_sglang_keeps_the_drafts_that_we_cannot_take(fallbacks, drafts, options, reason):
    random, calls = Random(), []
    arguments = verification(random, tree_masks(random, PREFIXES, "tree"))
    arguments[-4] = drafts
    DraftKernel(lambda *given, **keywords: calls.append((list(given), keywords)), False)(
        *arguments, **options
    )
    assert calls == [(arguments, options)]
    (line,) = fallbacks()
    assert reason in line


def call_flashinfer(q, caches, wrapper, **options):
    query = Query([q], q.shape[1], caches[0].dtype)
    kernel = flashinfer.Kernel(
        wrapper, query, "verify" if hasattr(wrapper, "_max_q_len") else "decode", False
    )
    return kernel(query.blanks[0], caches, **options)


def plan_for_drafts(masks, slots, is_packed):
    """A prefill wrapper's state. Its indices name the drafts too."""
    bits = [torch.nn.functional.pad(mask.flatten(), (0, -mask.numel() % 8)).view(-1, 8) for mask in masks]
    return SimpleNamespace(
        _qo_indptr_buf=torch.arange(len(masks) + 1) * DRAFTS,
        _paged_kv_indptr_buf=torch.tensor([0] + [mask.shape[1] for mask in masks]).cumsum(0),
        _paged_kv_indices_buf=slots,
        _max_q_len=DRAFTS,
        _custom_mask_buf=(torch.cat(bits) << torch.arange(8)).sum(dim=1).byte() if is_packed else None,
        _mask_indptr_buf=torch.tensor([0, *map(len, bits)]).cumsum(0).int(),
    )


@pytest.mark.parametrize("kind", ["decode", "causal", "tree"])
def test_flashinfers_plan_reaches_the_op(kind):
    random = Random()
    masks, (keys, values) = tree_masks(random, PREFIXES, kind), random.normal((2, 64, 2, 16), E4M3)
    wrapper = plan_for_drafts(masks, random.permutation(64), kind == "tree")
    options = {"q_indptr": wrapper._qo_indptr_buf, "max_q_len": DRAFTS}
    options["tree_mask"] = torch.cat([mask[:, -DRAFTS:] for mask in masks])
    given = {"sm_scale": 0.3, "logits_soft_cap": 3.0, "k_scale": 0.5, "v_scale": 2.0}
    if kind == "decode":
        options = {}
        del wrapper._max_q_len
    elif kind == "causal":
        options["window"] = 6
        given |= {"causal": True, "window_left": 5}
    q = random.normal((len(masks) * options.get("max_q_len", 1), 4, 16), BF16)
    cache = keys[:, None], values[:, None], wrapper._paged_kv_indptr_buf, wrapper._paged_kv_indices_buf
    options |= {"soft_cap": 3.0, "k_scale": torch.tensor(0.5), "v_scale": torch.tensor(2.0)}
    expected, _ = decodeops.gqa_paged_decode(q, *cache, 0.3, **options)
    assert_same_bits(call_flashinfer(q, (keys, values), wrapper, **given), expected)


@pytest.mark.parametrize(
    ("tokens", "is_packed", "options", "reason"),
    [
        (12, True, {"window_left": 5}, "sliding window"),
        (12, False, {}, "not causal"),
        (11, True, {}, "differ in their number"),
        (12, True, {"q_scale": 2.0}, "q_scale"),
    ],
)
def test_flashinfer_keeps_the_calls_that_we_cannot_take(tokens, is_packed, options, reason):
    wrapper = plan_for_drafts(tree_masks(Random(), PREFIXES, "tree"), torch.arange(64), is_packed)
    with pytest.raises(Declined, match=reason):
        call_flashinfer(torch.ones(tokens, 4, 16), torch.ones(2, 64, 2, 16), wrapper, sm_scale=1, **options)


@pytest.mark.parametrize("reason", ["kernel of its own", "that the back end changes"])
def test_no_result_comes_from_a_blank_query(fallbacks, reason):
    queries, writes = [], []

    def stock(q, k, v, layer, batch, save_kv_cache):
        writes.append(save_kv_cache)
        return queries.pop().claim(2 * q) if queries and "changes" in reason else 2 * q

    forward = with_kernel(stock, BF16, lambda _, query: nullcontext(queries.append(query)))
    q = Random().normal((3, 4, 16), BF16)
    assert forward(q, None, None, SimpleNamespace(tp_q_head_num=4), None).equal(2 * q)
    (line,) = fallbacks()
    assert reason in line and writes == [True, False]
