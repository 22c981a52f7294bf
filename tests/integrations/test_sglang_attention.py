"""The plugin's attention inside the real SGLang, on CPU tensors. Only its view of the GPU is faked."""

# ruff: noqa: E402, F811  The engine is imported only if it is there, and so are its fixtures

import inspect
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import decodeops
from support import engines, masked_models
from support.tensors import BF16, E4M3, Random

VERSION = engines.require_plugin("sglang")

from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd, extend_attention_fwd_unified
from sglang.srt import server_args
from sglang.srt.arg_groups import overrides
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.attention.triton_backend import ForwardMetadata
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context

from decodeops.integrations.sglang import cache, drafts, triton
from support.sglang_setup import SLOTS, configure, flash_attention, hopper, make_runner, plugins  # noqa: F401

HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 32
builds_a_backend = pytest.mark.skipif(VERSION >= (1, 0), reason="that needs a whole scheduler's state")


def resolved(model, **flags):
    arguments = server_args.ServerArgs(model_path=str(model), device="cuda", random_seed=0, **flags)
    if VERSION >= (1, 0):
        arguments.resolve_once()
    return pickle.loads(pickle.dumps(arguments))  # As a worker gets them


@pytest.mark.skipif(VERSION >= (1, 0), reason="that asks the driver")
@pytest.mark.parametrize(
    ("kind", "flags", "backend"),
    [
        ("window", {}, "fa3"),
        ("window", {"attention_backend": "triton"}, "triton"),
        ("window", {"enable_deterministic_inference": True}, "fa3"),
        ("chunks", {}, "fa3"),
        ("sparse", {}, "dsa"),
    ],
)
def test_sglang_resolves_its_arguments_as_without_the_flag(tmp_path, monkeypatch, kind, flags, backend):
    for module in (server_args, overrides):
        for name in ("is_cuda", "is_sm90_supported", "is_hopper_with_cuda_12_3"):
            monkeypatch.setattr(module, name, lambda: True, raising=False)
    monkeypatch.setattr(server_args, "get_device_memory_capacity", lambda _: 80_000)
    model = masked_models.write_config(masked_models.MODELS[kind], tmp_path)
    with mock.patch.dict("os.environ"):
        stock, ours = (resolved(model, decode_attention_backend=x, **flags) for x in (None, "decodeops"))
    assert ours == stock and ours.get_attention_backends() == (backend, backend)


@pytest.mark.parametrize("flag", [None, "decodeops"])
@pytest.mark.parametrize("is_draft_worker", [False, True])
def test_an_unknown_back_end_is_left_as_it_is(tmp_path, configure, fallbacks, flag, is_draft_worker):
    class TritonSubclass:
        decode_backend = "fa2"  # As in FlashInfer's, which is no pair of back ends either

    configure()
    backend = TritonSubclass()
    runner = make_runner(tmp_path, resolved("dummy", decode_attention_backend=flag))
    runner.is_draft_worker = is_draft_worker
    assert attention_registry.attn_backend_wrapper(runner, backend) is backend and vars(backend) == {}
    assert runner.server_args.decode_attention_backend is None
    assert ["TritonSubclass" in line for line in fallbacks()] == [True] * bool(flag and not is_draft_worker)


def test_the_name_is_no_back_end_of_its_own():
    with pytest.raises(ValueError, match="only as --decode-attention-backend"):
        attention_registry.ATTENTION_BACKENDS["decodeops"](None)


def test_the_kernel_takes_sglangs_arguments_and_their_defaults():
    theirs = inspect.signature(decode_attention_fwd).parameters.values()
    _, *ours, _ = inspect.signature(triton.DecodeKernel.__call__).parameters
    assert ours == [each.name for each in theirs if each.default is each.empty]
    defaults = {each.name: each.default for each in theirs if each.default is not each.empty}
    assert cache.unsupported(*[torch.empty(1, 1, 8)] * 4, **defaults) is None


def test_the_draft_kernel_takes_sglangs_arguments_and_their_defaults(fallbacks):
    theirs = list(inspect.signature(extend_attention_fwd).parameters.values())
    _, *ours, _ = inspect.signature(drafts.DraftKernel.__call__).parameters
    assert ours == [each.name for each in theirs[: len(ours)]]
    defaults = {each.name: each.default for each in theirs[len(ours) :]}
    ones, out, starts = torch.ones(1, 1, 8), torch.zeros(1, 1, 8), torch.tensor([0, 1])
    tensors = ones, ones, ones, out, ones, ones, starts, starts, starts
    drafts.DraftKernel(None, False)(*tensors, None, True, None, 1, 1.0, 1.0, 1.0, **defaults)
    assert out.equal(ones) and fallbacks() == []


@pytest.mark.parametrize("earlier_keys", [-1, 2])
def test_the_prefill_kernel_takes_sglangs_arguments_and_their_defaults(fallbacks, earlier_keys):
    theirs = list(inspect.signature(extend_attention_fwd_unified).parameters.values())
    _, *ours, _ = inspect.signature(triton.PrefillKernel.__call__).parameters
    assert ours == [each.name for each in theirs[: len(ours)]]
    options = {each.name: each.default for each in theirs[len(ours) :]} | {
        "sliding_window_size": earlier_keys
    }
    q, k, v = Random().normal((3, 9, 2, 8))
    out, slots, starts = torch.empty(5, 2, 8), Random().permutation(9), torch.tensor([0, 4, 5])
    tensors = q[:5], out, k, v, 2.0, 3.0, starts, torch.tensor([0, 6, 9, 0]), slots, torch.tensor([2, 2]), 4
    stock = mock.Mock()
    triton.PrefillKernel(stock, False)(*tensors, **options)
    for token, (first, end) in enumerate([(0, 3), (0, 4), (0, 5), (0, 6), (6, 9)]):
        seen = slots[first:end][-3 if earlier_keys > 0 else 0 :]
        weights = torch.einsum("hd,shd->hs", q[token], 2 * k[seen] / 8**0.5).softmax(dim=1)
        torch.testing.assert_close(out[token], torch.einsum("hs,shd->hd", weights, 3 * v[seen]))
    assert fallbacks() == [] and not stock.called

    triton.PrefillKernel(stock, False)(*tensors, **options | {"is_causal": False})
    stock.assert_called_once_with(*tensors, **options | {"is_causal": False})
    assert ["not causal" in line for line in fallbacks()] == [True]


@pytest.fixture
def make_backend(tmp_path):
    def make(name, cache_dtype=BF16, window=None, page_size=1, has_mla=False, pool_class=MHATokenToKVPool):
        if has_mla:
            pool = MLATokenToKVPool(SLOTS, page_size, cache_dtype, 512, 64, 1, "cpu", False)
        else:
            sizes = SLOTS, page_size, cache_dtype, KV_HEADS, HEAD_SIZE
            pool = pool_class(*sizes, 1, "cpu", False, enable_alt_stream=False)
        runner = make_runner(tmp_path, get_context().server_args, pool, window)
        runner.server_args._decodeops_attention = True
        backend = attention_registry.ATTENTION_BACKENDS[name](runner)
        return attention_registry.attn_backend_wrapper(runner, backend)

    return make


@builds_a_backend
def test_of_a_pair_only_the_back_end_for_decode_is_taken(tmp_path, configure, fallbacks):
    configure()
    pool = MHATokenToKVPool(SLOTS, 1, BF16, KV_HEADS, HEAD_SIZE, 1, "cpu", False, enable_alt_stream=False)
    runner = make_runner(tmp_path, get_context().server_args, pool)
    runner.server_args._decodeops_attention = True
    parts = [attention_registry.ATTENTION_BACKENDS["triton"](runner) for _ in ("prefill", "decode")]
    attention_registry.attn_backend_wrapper(runner, HybridAttnBackend(runner, *parts))
    assert ["forward_decode" in vars(part) for part in parts] == [False, True] and fallbacks() == []


@builds_a_backend
def test_an_unknown_cache_is_left_as_it_is(make_backend, configure, fallbacks):
    configure()
    backend = make_backend("triton", pool_class=type("LaterPool", (MHATokenToKVPool,), {}))
    (line,) = fallbacks()
    assert "LaterPool" in line and "forward_decode" not in vars(backend)


@builds_a_backend
@pytest.mark.parametrize(
    ("mode", "deterministic", "reason"),
    [("decode", False, None), ("prefill", False, "attention-mode decode"), ("decode", True, "deterministic")],
)
def test_drafts_are_taken_or_named(make_backend, configure, fallbacks, mode, deterministic, reason):
    configure(
        speculative_num_draft_tokens=4,
        speculative_attention_mode=mode,
        enable_deterministic_inference=deterministic,
    )
    assert ("forward_extend" in vars(make_backend("triton"))) == (reason is None or deterministic)
    assert [reason in line for line in fallbacks()] == [True] * (reason is not None)


@builds_a_backend
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3])
def test_triton_decodes_what_it_wrote(
    make_backend, monkeypatch, configure, cache_dtype, window, deterministic
):
    configure(enable_deterministic_inference=deterministic)
    backend = make_backend("triton", cache_dtype, window)
    layer = RadixAttention(HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0, logit_cap=2.0, sliding_window_size=window)
    scales = {}
    if cache_dtype == E4M3:
        scales = {"k_scale": torch.tensor(0.25), "v_scale": torch.tensor(4.0)}
        vars(layer).update(scales, k_scale_float=0.25, v_scale_float=4.0)
    calls, op = [], cache.gqa_paged_decode_out
    monkeypatch.setattr(cache, "gqa_paged_decode_out", lambda *a, **k: calls.append(k) or op(*a, **k))

    random, steps = Random(), 6
    slots = random.permutation(SLOTS)[: 2 * steps].view(2, steps) + 1
    q, k, v = random.normal((2, steps, HEADS + 2 * KV_HEADS, HEAD_SIZE), BF16).split([HEADS, 2, 2], dim=2)
    stored = [(x / scales.get(name, 1)).to(cache_dtype) for x, name in ((k, "k_scale"), (v, "v_scale"))]
    for step in range(steps):
        seen = slots[:, : step + 1][:, -(window or steps) :]
        indices = {"kv_indptr": torch.arange(4).int() * seen.shape[1], "kv_indices": seen.flatten()}
        blanks = dict.fromkeys(inspect.signature(ForwardMetadata).parameters)
        prefix = "window_" if window else ""
        backend.forward_metadata = ForwardMetadata(**blanks | {prefix + k: x for k, x in indices.items()})
        batch = SimpleNamespace(out_cache_loc=slots[:, step])
        out = backend.forward_decode(q[:, step], k[:, step].clone(), v[:, step].clone(), layer, batch)
        lengths = torch.full((2,), step + 1)
        expected, _ = decodeops.flash_decode(
            q[:, step], *stored, lengths, 0.3, window=window, soft_cap=2, **scales
        )
        torch.testing.assert_close(out, expected.flatten(1), rtol=2**-7, atol=1e-4)
    assert [call["batch_invariant"] for call in calls] == [deterministic] * steps


LENGTHS, DRAFTS = torch.tensor([21, 3]), 3
TREE = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool)


def make_batch(backend, mode=ForwardMode.DECODE, **more):
    """With random keys in the cache. The lengths count a decoded token, but not drafts."""
    pool = backend.token_to_kv_pool
    for index, buffer in enumerate(pool.get_kv_buffer(0)):
        buffer.copy_(Random(index).normal(buffer.shape))
    masks = [torch.cat([TREE.new_ones(DRAFTS, length), TREE], dim=1).flatten() for length in LENGTHS]
    batch = SimpleNamespace(
        forward_mode=mode,
        batch_size=2,
        seq_lens=LENGTHS,
        seq_lens_cpu=LENGTHS,
        req_pool_indices=torch.arange(2),
        spec_info=SimpleNamespace(custom_mask=torch.cat(masks)) if mode.is_target_verify() else None,
        out_cache_loc=backend.req_to_token[range(2), LENGTHS - 1].long(),
        encoder_lens=None,
        attn_cp_metadata=None,
        attn_attend_prefix_cache=None,
        **more,
    )
    backend.init_forward_metadata(batch)
    return batch


def cached(backend):
    """Keys and values, as [requests, tokens, heads, size]."""
    return [buffer[backend.req_to_token.long()] for buffer in backend.token_to_kv_pool.get_kv_buffer(0)]


def assert_close(out, expected):
    torch.testing.assert_close(out, expected.flatten(1), rtol=2**-6, atol=2**-6)


@builds_a_backend
@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3])
def test_fa3_decodes_what_it_wrote(
    flash_attention, make_backend, configure, fallbacks, cache_dtype, window, page_size
):
    configure()
    earlier_keys = window and window - 1  # As the models give it
    backend = make_backend("fa3", cache_dtype, earlier_keys, page_size)
    layer = RadixAttention(
        HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0, logit_cap=2.0, sliding_window_size=earlier_keys
    )
    scales = {"k_scale": torch.tensor(0.25), "v_scale": torch.tensor(4.0)} if cache_dtype == E4M3 else {}
    vars(layer).update(scales)
    q, k, v = Random().normal((2, HEADS + 2 * KV_HEADS, HEAD_SIZE), BF16).split([HEADS, 2, 2], dim=1)
    batch, sinks, stored = (
        make_batch(backend),
        torch.arange(4.0),
        (v / scales.get("v_scale", 1)).to(cache_dtype),
    )

    out = backend.forward(q.flatten(1), k, v, layer, batch, sinks=sinks)
    keys, values = cached(backend)
    assert values[range(2), LENGTHS - 1].float().equal(stored.float())
    options = {"window": window, "soft_cap": 2, "sinks": sinks} | scales
    assert out.equal(decodeops.flash_decode(q, keys, values, LENGTHS, 0.3, **options)[0].flatten(1))
    assert fallbacks() == [] and not flash_attention.flash_attn_with_kvcache.called


@builds_a_backend
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3])
def test_fa3_decodes_latents(flash_attention, make_backend, configure, fallbacks, cache_dtype, is_split):
    configure()
    backend = make_backend("fa3", cache_dtype, page_size=4, has_mla=True)
    layer, batch = RadixAttention(HEADS, 576, 0.05, 1, 0, v_head_dim=512), make_batch(backend)
    q = Random().normal((2, HEADS, 576), BF16)
    given, options = (q[..., :512], {"q_rope": q[..., 512:]}) if is_split else (q, {})
    out = backend.forward(given, None, None, layer, batch, **options)
    for row, keys in enumerate(cached(backend)[0].float()):
        keys = keys[: LENGTHS[row], 0]
        expected = (q[row].float() @ keys.T * 0.05).softmax(dim=1) @ keys[:, :512]
        assert_close(out[row, None].float(), expected[None])
    assert fallbacks() == []


@builds_a_backend
def test_fa3_keeps_to_a_chunk_in_a_graphs_buffers(flash_attention, make_backend, configure, fallbacks):
    """Those are captured at length 1, and filled for each step."""
    configure()
    backend = make_backend("fa3")
    backend.has_local_attention, backend.attention_chunk_size = True, 8
    layer, batch = RadixAttention(HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0, use_irope=True), make_batch(backend)
    backend.init_cuda_graph_state(2, 2)
    metadata = backend.forward_metadata
    metadata.cache_seqlens_int32.fill_(1)
    backend._maybe_update_local_attn_metadata_for_capture(metadata, 2)
    metadata.cache_seqlens_int32.copy_(LENGTHS)
    backend._maybe_update_local_attn_metadata_for_replay(metadata, 2)

    q = Random().normal((2, HEADS, HEAD_SIZE), BF16)
    keys, values = (torch.stack([x[0, 16:24], x[1, :8]]) for x in cached(backend))
    expected, _ = decodeops.flash_decode(q, keys, values, LENGTHS % 8, 0.3)
    assert backend.forward(q, None, None, layer, batch).equal(expected.flatten(1)) and fallbacks() == []


@builds_a_backend
@pytest.mark.parametrize(("branches", "window"), [(1, None), (1, 4), (2, None)])
def test_fa3_verifies_drafts(flash_attention, make_backend, configure, fallbacks, branches, window):
    arguments = {"speculative_num_draft_tokens": DRAFTS, "speculative_eagle_topk": branches}
    configure(speculative_attention_mode="decode", **arguments)
    backend = make_backend("fa3")
    layer = RadixAttention(HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0, sliding_window_size=window and window - 1)
    batch, q = make_batch(backend, ForwardMode.TARGET_VERIFY), Random().normal((6, HEADS, HEAD_SIZE), BF16)
    options = {"q_indptr": torch.tensor([0, 3, 6]), "max_q_len": DRAFTS, "window": window}
    options["tree_mask"] = TREE.repeat(2, 1) if branches > 1 else None
    expected, _ = decodeops.flash_decode(q, *cached(backend), LENGTHS + DRAFTS, 0.3, **options)
    assert_close(backend.forward(q, None, None, layer, batch), expected)
    assert fallbacks() == [] and not flash_attention.flash_attn_with_kvcache.called

    batch.forward_mode = ForwardMode.EXTEND  # However short, a prefill is FlashAttention's
    backend.forward(q, None, None, layer, batch)
    assert fallbacks() == [] and flash_attention.flash_attn_with_kvcache.called


@builds_a_backend
@pytest.mark.parametrize("is_causal", [True, False])
def test_fa3_prefills_in_deterministic_mode(flash_attention, make_backend, configure, fallbacks, is_causal):
    configure(enable_deterministic_inference=True)
    backend, counts = make_backend("fa3"), torch.tensor([5, 3])
    kind = AttentionType.DECODER if is_causal else AttentionType.ENCODER_ONLY
    layer = RadixAttention(HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0, attn_type=kind)
    lengths = {"extend_seq_lens_cpu": counts.tolist(), "extend_prefix_lens_cpu": (LENGTHS - counts).tolist()}
    batch = make_batch(backend, ForwardMode.EXTEND, extend_seq_lens=counts, **lengths)
    q = Random().normal((8, HEADS, HEAD_SIZE), BF16)
    options = {"q_indptr": torch.tensor([0, 5, 8]), "max_q_len": 5, "batch_invariant": True}
    expected = decodeops.flash_decode(q, *cached(backend), LENGTHS, 0.3, **options)[0] if is_causal else q
    assert backend.forward(q, None, None, layer, batch).equal(expected.flatten(1))
    assert ["not causal" in line for line in fallbacks()] == [True] * (not is_causal)


@builds_a_backend
@pytest.mark.parametrize(
    ("options", "reason"), [({"aux_tensors": [1]}, "the option aux_tensors"), ({}, "torch.float32 query")]
)
def test_fa3_gets_the_real_query_of_a_declined_call(
    flash_attention, make_backend, configure, fallbacks, options, reason
):
    configure()
    backend = make_backend("fa3", E4M3)
    layer, batch = RadixAttention(HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0), make_batch(backend)
    layer.k_scale = layer.v_scale = torch.tensor(0.5)
    q, k, v = Random().normal((2, HEADS + 2 * KV_HEADS, HEAD_SIZE)).split([HEADS, 2, 2], dim=1)
    stored = (v / 0.5).to(E4M3)
    out = backend.forward(q, k, v, layer, batch, **options)
    assert out.float().equal(q.to(E4M3).float().flatten(1))
    assert cached(backend)[1][range(2), LENGTHS - 1].float().equal(stored.float())  # Scaled once
    (line,) = fallbacks()
    assert reason in line


@builds_a_backend
@pytest.mark.parametrize("mode", [ForwardMode.DECODE, ForwardMode.TARGET_VERIFY, ForwardMode.EXTEND])
def test_flashinfer_reads_its_wrappers_plan(tmp_path, configure, fallbacks, mode):
    """Building that back end needs a GPU, so this one has only what its forward methods read."""
    if mode == ForwardMode.EXTEND:
        configure(enable_deterministic_inference=True)
    else:
        configure(speculative_num_draft_tokens=DRAFTS, speculative_attention_mode="decode")
    pool = MHATokenToKVPool(SLOTS, 1, BF16, KV_HEADS, HEAD_SIZE, 1, "cpu", False, enable_alt_stream=False)
    runner, tokens = make_runner(tmp_path, get_context().server_args, pool), 1 if mode.is_decode() else DRAFTS
    runner.server_args._decodeops_attention = True
    slots, lengths, starts = runner.req_to_token_pool.req_to_token, LENGTHS + tokens, torch.arange(3) * tokens
    starts[-1] -= int(mode == ForwardMode.EXTEND)  # Prompts differ in length
    wrapper = SimpleNamespace(
        forward=None,
        _paged_kv_indptr_buf=torch.tensor([0, *lengths.cumsum(0)]),
        _paged_kv_indices_buf=torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)]),
        _qo_indptr_buf=starts,
        _max_q_len=tokens,
        _custom_mask_buf=None,
    )
    backend = FlashInferAttnBackend.__new__(FlashInferAttnBackend)
    vars(backend).update(
        token_to_kv_pool=pool,
        req_to_token=slots,
        decode_backend="fa2",
        num_wrappers=1,
        decode_uses_dequant_workspace=False,
        prefill_uses_dequant_workspace=False,
        init_forward_metadata=lambda _: None,
        forward_metadata=SimpleNamespace(
            decode_wrappers=[wrapper], prefill_wrappers=[wrapper], use_ragged=False, multi_item_params=None
        ),
    )
    attention_registry.attn_backend_wrapper(runner, backend)
    layer, batch = RadixAttention(HEADS, HEAD_SIZE, 0.3, KV_HEADS, 0), make_batch(backend, mode)
    q = Random().normal((int(starts[-1]), 2 * HEADS, HEAD_SIZE), BF16)[:, :HEADS]
    expected, _ = decodeops.flash_decode(q, *cached(backend), lengths, 0.3, q_indptr=starts, max_q_len=tokens)
    assert backend.forward(q.flatten(1), None, None, layer, batch).equal(expected.flatten(1))
    assert fallbacks() == [] and wrapper.forward is None
