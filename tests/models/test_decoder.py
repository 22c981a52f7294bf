"""`DecoderBlock` and `Decoder`: their results beside transformers', and their KV cache."""

import dataclasses
import json
import math
from functools import partial
from unittest import mock

import pytest
import torch

import decodeops
from decodeops import formats, models
from decodeops.formats import fp8
from decodeops.linear import Fp4Linear, Int4Linear, PackedLinear
from decodeops.models import layout, mixture
from decodeops.models.projections import QUANTIZERS, SideBySide
from support import backends
from support.compression import compress, preset
from support.models import (
    FAMILIES,
    MIXTURES,
    SIZES,
    SLIDING,
    YARN,
    edit_config,
    random_model,
    random_tokens,
    randomised,
    real_checkpoint,
    save,
    transformers_logits,
)
from support.tensors import BF16, F16, F32, Random, assert_same_bits
from support.weights import dequantize

pytestmark = backends.on("reference", "cuda")
PASSES = [33, 1, 1, 5, 34]  # A prefill, decode steps, a draft, and a prefill after them
TOKENS = random_tokens(2, sum(PASSES))


def in_passes(model, inputs, passes=PASSES):
    """Over a cache full of NaN, so that a read past the tokens shows."""
    for name, buffer in model.named_buffers():
        if name.endswith("_cache"):
            buffer.fill_(math.nan)
    return torch.cat([model(part) for part in inputs.split(passes, dim=1)], dim=1).cpu()


def assert_as_close(ours, theirs, exact):
    """Two roundings of one computation differ by chance, which the factors allow for."""
    our_error, their_error = ((each.float() - exact).norm(dim=-1) for each in (ours, theirs))
    assert our_error.mean() <= 1.1 * their_error.mean()
    assert our_error.max() <= 2 * their_error.max()


def assert_computes(model, twin, dtype=BF16):
    """`twin` is transformers' model in fp32, with the weights that ours should stand for."""
    exact = twin(TOKENS).logits
    assert_as_close(in_passes(model, TOKENS), twin.to(dtype)(TOKENS).logits, exact)


@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, BF16) for family in FAMILIES), ("qwen3", F16)], ids=str
)
def test_logits_are_as_close_to_fp32_as_transformers_own(backend, family, dtype, tmp_path):
    model = models.load(save(family, tmp_path, dtype, max_shard_size="200KB"), 2, 80, device=backend.device)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert model.embedding.dtype == dtype
    assert (model.head.weight is model.embedding) == model.config.tied_embeddings
    theirs, exact = (transformers_logits(tmp_path, TOKENS, each) for each in (dtype, F32))
    assert_as_close(in_passes(model, TOKENS), theirs, exact)


FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "yarn-top-level-length": ("qwen2-yarn", {"original_max_position_embeddings": 8}),
    "llama3-top-level-length": ("llama3", {"original_max_position_embeddings": 512}),
    "yarn-attn_factor": ("qwen2-yarn", {"rope_parameters": YARN | {"attn_factor": 0.5, "truncate": True}}),
    "yarn-untruncated": ("qwen2-yarn", {"rope_parameters": YARN | {"truncate": False}}),
    "no-layer-slides": ("qwen2", SLIDING | {"layer_types": None}),
    "every-layer-slides": ("mistral", {"sliding_window": 8}),
    "later-layers-slide": ("qwen2-window", {"layer_types": None}),
    "listed-layers-slide": ("qwen3", SLIDING | FIRST_SLIDES),
    "listed-layers-of-mistral-slide": ("mistral", {"sliding_window": 8} | FIRST_SLIDES),
    "window-that-is-off": ("qwen3", {"use_sliding_window": False, "sliding_window": 8}),
    "window-as-long-as-the-cache": ("llama3", {"sliding_window": 80}),
}


@pytest.mark.parametrize(("family", "changes"), SETTINGS.values(), ids=SETTINGS)
def test_a_setting_means_what_it_does_to_transformers(backend, family, changes, tmp_path):
    edit_config(save(family, tmp_path, F16), **changes)
    theirs, exact = (transformers_logits(tmp_path, TOKENS, each) for each in (F16, F32))
    assert_as_close(in_passes(models.load(tmp_path, 2, 80, device=backend.device), TOKENS), theirs, exact)


def test_smollm2(backend):
    checkpoint = real_checkpoint()
    prompt = "Why is the sky blue by day, and why does it turn red and orange when the sun goes down?"
    tokens = torch.tensor([models.encode_prompt(checkpoint.tokenizer(), prompt)])
    model = models.load(checkpoint, 1, 128, device=backend.device)
    ours = in_passes(model, tokens, [tokens.shape[1] - 8, 1, 1, 6])
    assert_as_close(ours, *(transformers_logits(checkpoint.name, tokens, each) for each in (BF16, F32)))


@pytest.mark.parametrize(("quantize", "layer_type"), [("int4", Int4Linear), ("nvfp4", Fp4Linear)])
def test_quantising_at_load(backend, quantize, layer_type, tmp_path):
    model = models.load(save("qwen2", tmp_path), 2, 80, device=backend.device, quantize=quantize)
    assert [type(layer) for layer in model.blocks[1].children()] == [layer_type] * 4
    twin = random_model("qwen2")
    for name, weight in twin.named_parameters():
        if name.endswith("proj.weight"):  # A GPU's division may round a scale the other way
            packed = QUANTIZERS[quantize](weight.to(backend.device, BF16))
            weight.copy_(dequantize(packed))
    assert_computes(model, twin)


def write_checkpoint(folder, twin, tensors):
    twin.config.save_pretrained(folder)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    pytest.importorskip("safetensors.torch").save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "NVFP4A16"])
def test_a_checkpoint_of_compressed_tensors(backend, scheme, tmp_path):
    twin, settings = random_model("qwen3"), preset(scheme)
    if scheme == "W4A16_ASYM":
        settings = {"weights": settings["weights"].model_copy(update={"group_size": 64})}
    twin.config.save_pretrained(tmp_path)
    quantization, tensors = compress(twin, tmp_path, ["lm_head", "re:.*0.self_attn.v_proj"], **settings)
    write_checkpoint(tmp_path, twin, tensors)
    edit_config(tmp_path, quantization_config=quantization)
    model = models.load(tmp_path, 2, 80, device=backend.device, dtype=BF16)
    assert isinstance(model.blocks[0].qkv, SideBySide)
    assert isinstance(model.blocks[1].qkv, PackedLinear)

    plain = random_model("qwen3")
    plain.load_state_dict(twin.state_dict(), strict=False)
    assert_computes(model, plain)


def gptq_tensors(weight, order):
    """As AutoGPTQ stores a symmetric layer, in groups of 32 that follow `order`. It rounds `weight` too."""
    packed = formats.quantize_int4(weight[:, order].half(), 32)
    weight[:, order] = dequantize(packed)
    codes = formats.unpack_int4(packed.weight)[:, order.argsort()]
    return {
        "qweight": formats.pack_int4(codes ^ -8).T,  # The nibbles of code + 8
        "scales": packed.scales.T,
        "qzeros": torch.full((len(order) // 32, len(weight) // 8), 0x77777777, dtype=torch.int32),
        "g_idx": (order.argsort() // 32).int(),
        "bias": torch.zeros(len(weight), dtype=F16),
    }


def test_a_gptq_checkpoint_with_activation_order_and_a_quantised_head(backend, tmp_path):
    twin = random_model("qwen3", F16)
    tensors = {name: tensor.half() for name, tensor in twin.state_dict().items()}
    for name, layer in twin.named_modules():
        if isinstance(layer, torch.nn.Linear):
            order = Random("up" if "up_proj" in name else "rest").permutation(layer.in_features).long()
            tensors |= {f"{name}.{key}": tensor for key, tensor in gptq_tensors(layer.weight, order).items()}
            del tensors[f"{name}.weight"]
    write_checkpoint(tmp_path, twin, tensors)
    (tmp_path / "quantize_config.json").write_text(
        json.dumps({"bits": 4, "group_size": 32, "desc_act": True})
    )
    model = models.load(tmp_path, 2, 80, device=backend.device)
    block = model.blocks[0]
    assert [type(each) for each in (block.qkv, block.gate_up, model.head)] == [
        Int4Linear,
        SideBySide,
        Int4Linear,
    ]
    assert_computes(model, twin, F16)


@pytest.fixture
def assert_mixture_computes(monkeypatch):
    """`assert_computes` for a model with experts.

    Rounding can swap two experts that all but tie, which changes a token's logits by far more than rounding.
    So the twin follows our choices, with weights of its own, once it has agreed that they are as good as any.
    """
    choices = []

    def recorded(*args, route=mixture.moe_route, **options):
        weights, ids = route(*args, **options)
        choices.append(ids.long().cpu().unflatten(0, (len(TOKENS), -1)))
        return weights, ids

    def follow(ids, router, inputs, outputs):
        logits = outputs[0].float()
        if outputs[0].dtype == F32:
            shortfalls = logits.topk(router.top_k).values - logits.gather(1, ids)
            assert shortfalls.abs().max() < 0.1 * logits.std()  # Neighbours lie about 0.4 of these apart
            assert (shortfalls == 0).float().mean() > 0.95
        weights = logits.softmax(dim=1).gather(1, ids)
        weights = weights / weights.sum(dim=1, keepdim=True) if router.norm_topk_prob else weights
        return outputs[0], weights.to(outputs[1].dtype), ids

    def check(model, twin, dtype=BF16):
        monkeypatch.setattr(mixture, "moe_route", recorded)
        model.fuses_layers = False  # That op keeps its choices to itself
        ours = in_passes(model, TOKENS)
        routers = [module for name, module in twin.named_modules() if name.endswith(layout.ROUTER)]
        for index, router in enumerate(routers):
            ids = torch.cat(choices[index :: len(routers)], dim=1).flatten(0, 1)
            router.register_forward_hook(partial(follow, ids))
        exact = twin(TOKENS).logits
        assert_as_close(ours, twin.to(dtype)(TOKENS).logits, exact)

    return check


@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, BF16) for family in MIXTURES), ("qwen3-moe", F16)], ids=str
)
def test_a_mixture_of_experts(backend, family, dtype, tmp_path, assert_mixture_computes):
    model = models.load(save(family, tmp_path, dtype), 2, 80, device=backend.device)
    assert_mixture_computes(model, random_model(family, dtype), dtype)


def matrices_of(twin):
    """Views of those that are quantised, by the names that checkpoints give them."""
    tensors = layout.unstack_experts(twin.state_dict())
    return {
        name.removesuffix(".weight"): each for name, each in tensors.items() if name.endswith("proj.weight")
    }


@pytest.mark.parametrize(("quantize", "code"), [("int4", torch.int32), ("nvfp4", torch.uint8)])
def test_quantising_experts_at_load(backend, quantize, code, tmp_path, assert_mixture_computes):
    model = models.load(save("qwen3-moe", tmp_path), 2, 80, device=backend.device, quantize=quantize)
    experts = model.blocks[1].experts
    assert [each.weight.dtype for each in experts.children()] == [BF16, code, code]
    twin = random_model("qwen3-moe")
    for weight in matrices_of(twin).values():
        weight.copy_(dequantize(QUANTIZERS[quantize](weight.to(backend.device, BF16))))
    assert_mixture_computes(model, twin)


def write_gptq_mixture(folder, changed="", order=None):
    """The layer whose name ends in `changed` is in activation `order`, or without one stays in 16 bits."""
    twin = random_model("qwen3-moe", F16)
    tensors = {name: tensor.half() for name, tensor in layout.unstack_experts(twin.state_dict()).items()}
    for name, weight in matrices_of(twin).items():
        columns = order if changed and name.endswith(changed) else torch.arange(weight.shape[1])
        if columns is not None:
            tensors |= {f"{name}.{key}": tensor for key, tensor in gptq_tensors(weight, columns).items()}
            del tensors[f"{name}.weight"]
    write_checkpoint(folder, twin, tensors)
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    return twin


def test_a_gptq_checkpoint_of_experts(backend, tmp_path, assert_mixture_computes):
    twin = write_gptq_mixture(tmp_path)
    model = models.load(tmp_path, 2, 80, device=backend.device)
    assert model.blocks[0].experts.down.weight.dtype == torch.int32
    assert_mixture_computes(model, twin, F16)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (None, "in 16 bits is not supported: it must be in INT4 with groups of 32"),
        (Random().permutation(128), "is in activation order"),
    ],
    ids=["formats", "order"],
)
def test_experts_that_cannot_be_stacked_are_named(backend, tmp_path, order, message):
    write_gptq_mixture(tmp_path, "1.mlp.experts.5.up_proj", order)
    with pytest.raises(models.UnsupportedModel, match=f"model.layers.1.mlp.experts.5.up_proj {message}"):
        models.load(tmp_path, device=backend.device)


def in_steps(model, monkeypatch):
    """After a prefill every pass is small enough for `decoder_layers`, and must take it."""
    calls = []

    def counted(*args, op=decodeops.decoder_layers, **options):
        calls.append(len(options["k_caches"]))
        op(*args, **options)

    monkeypatch.setattr(decodeops, "decoder_layers", counted)
    passes = [50, *[1] * 16, *[2] * 4]
    logits = in_passes(model, TOKENS, passes)[:, passes[0] :]
    assert sum(calls) == len(model.blocks) * (len(passes) - 1)
    return logits


def assert_steps_compute(model, twin, dtype, monkeypatch):
    """A swap of two experts spoils a token, in either model. So it is the median token that counts."""
    ours = in_steps(model, monkeypatch)
    exact = twin(TOKENS).logits[:, -ours.shape[1] :]
    theirs = twin.to(dtype)(TOKENS).logits[:, -ours.shape[1] :].float()
    if not model.config.mixture:
        return assert_as_close(ours, theirs, exact)
    assert (ours - exact).norm(dim=-1).median() <= 1.1 * (theirs - exact).norm(dim=-1).median()


WIDE_MIXTURE = {
    "num_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_separate_ops_leave_rope_to_attention(backend, family, tmp_path):
    model = models.load(save(family, tmp_path, F16), 2, 80, device=backend.device)
    model.fuses_layers, twin, passes = False, random_model(family, F16), [66, *[1] * 8]
    with mock.patch.object(decodeops, "rope_paged_decode", wraps=decodeops.rope_paged_decode) as op:
        ours = in_passes(model, TOKENS, passes)
    assert op.call_count == 8 * len(model.blocks)
    exact = twin(TOKENS).logits
    assert_as_close(ours[:, 66:], twin.half()(TOKENS).logits[:, 66:], exact[:, 66:])


@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES])
def test_steps_of_a_few_tokens_run_as_one_op(backend, family, tmp_path, monkeypatch):
    model = models.load(save(family, tmp_path, F16), 2, 80, device=backend.device)
    assert_steps_compute(model, random_model(family, F16), F16, monkeypatch)


def fp8_tensors(weight, scales_of):
    """It rounds `weight` too."""
    name, block = {
        "blocks": ("weight_scale_inv", (128, 128)),
        "rows": ("weight_scale", (1, weight.shape[1])),
        "tensor": ("weight_scale", weight.shape),
    }[scales_of]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[
        : len(weight), : weight.shape[1]
    ]
    codes = (weight / spread).to(fp8.DTYPE)
    weight.copy_(codes.float() * spread)
    return {"weight": codes, name: scales} | (
        {"input_scale": torch.ones(())} if scales_of == "tensor" else {}
    )


FP8_CONFIGS = {
    "blocks": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "rows": {"quant_method": "compressed-tensors", "format": "float-quantized"},
    "tensor": {"quant_method": "modelopt", "quant_algo": "FP8"},
}


def write_fp8(folder, model_type, scales_of):
    sizes = SIZES | {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    twin = randomised(model_type, F16, **sizes, **WIDE_MIXTURE if model_type == "qwen3_moe" else {})
    tensors = {name: tensor.half() for name, tensor in layout.unstack_experts(twin.state_dict()).items()}
    for name, weight in matrices_of(twin).items():
        tensors |= {f"{name}.{key}": tensor for key, tensor in fp8_tensors(weight, scales_of).items()}
    write_checkpoint(folder, twin, tensors)
    edit_config(folder, quantization_config=FP8_CONFIGS[scales_of])
    return twin, tensors


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("scales_of", FP8_CONFIGS)
def test_an_fp8_checkpoint(backend, model_type, scales_of, tmp_path, monkeypatch):
    twin, _ = write_fp8(tmp_path, model_type, scales_of)
    model = models.load(tmp_path, 2, 80, device=backend.device)
    assert model.blocks[1].qkv.codes.dtype == fp8.DTYPE
    assert_steps_compute(model, twin, F16, monkeypatch)


def test_fp8_scales_of_another_shape_are_named(backend, tmp_path):
    twin, tensors = write_fp8(tmp_path, "qwen3", "blocks")
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"
    write_checkpoint(tmp_path, twin, tensors | {name: tensors[name].T})
    edit_config(tmp_path, quantization_config=FP8_CONFIGS["blocks"])
    with pytest.raises(ValueError, match=rf"{name} must be one value, \[384, 1\] or \[3, 2\], got \[2, 3\]"):
        models.load(tmp_path, device=backend.device)


def test_rounding_to_fp8_at_load(backend, tmp_path):
    model = models.load(save("qwen2", tmp_path), 2, 80, device=backend.device, quantize="fp8")
    twin = random_model("qwen2")
    for weight in matrices_of(twin).values():
        codes, scales = fp8.quantize_fp8(weight.to(backend.device, BF16))
        rounded = (codes.float() * scales[:, None]).cpu()
        assert ((rounded - weight).abs() <= weight.abs() / 16 + 1e-5).all()
        weight.copy_(rounded)
    assert_computes(model, twin)


def new_block(device, max_length=80):
    twin = random_model("qwen3")
    config = models.ModelConfig.from_json(twin.config.to_dict())
    block = models.DecoderBlock(config, 2, max_length, device=device, batch_invariant=True)
    block.load_weights(twin.model.layers[0].state_dict())
    return block, twin


def hidden_states(tokens, device, seed=""):
    return Random(seed).normal((2, tokens, 128), BF16).to(device)


def test_a_block_computes_what_transformers_layer_does(backend):
    block, twin = new_block(backend.device)
    x = hidden_states(sum(PASSES), backend.device)
    ours = in_passes(block, x)
    assert_same_bits(x.cpu(), hidden_states(sum(PASSES), "cpu"))

    def first_layer(dtype):
        outputs = twin.to(dtype).model(inputs_embeds=x.to("cpu", dtype), output_hidden_states=True)
        return outputs.hidden_states[1]

    exact = first_layer(F32)
    assert_as_close(ours, first_layer(BF16), exact)


def test_tokens_that_were_rolled_back_leave_no_trace(backend):
    block, _ = new_block(backend.device)
    x = hidden_states(9, backend.device)
    expected = block(x)
    block.rollback_kv_cache(4)
    block(hidden_states(7, backend.device, "rejected"))
    block.rollback_kv_cache(7)
    assert block.length == 5
    assert_same_bits(in_order(block, x[:, 5:]).cpu(), expected[:, 5:].cpu())


def in_order(block, x):
    return torch.cat([block(token) for token in x.split(1, dim=1)], dim=1)


def test_a_refused_call_leaves_the_block_as_it_was(backend):
    block, twin = new_block(backend.device, max_length=8)
    x = hidden_states(8, backend.device)
    expected = block(x)
    block.rollback_kv_cache(2)
    before = {name: buffer.to("cpu", copy=True) for name, buffer in block.named_buffers()}
    weights = twin.model.layers[1].state_dict()
    del weights["mlp.down_proj.weight"]

    for call, argument, message in [
        (block, x[:, :3], "overflow: it holds 6 of 8 tokens, and 3 more"),
        (block, x[:, :0], "at least one token"),
        (block, x[:1, :1], r"must be \[2, tokens, 128\], got \[1, 1, 128\]"),
        (block, x[:, :1].float(), "must be torch.bfloat16"),
        (block.rollback_kv_cache, 7, "cannot roll back 7 tokens: the KV cache holds 6"),
        (block.rollback_kv_cache, -1, "cannot roll back -1"),
        (block.load_weights, weights, "lack mlp.down_proj.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(argument)
    assert block.length == 6
    for name, buffer in block.named_buffers():
        assert_same_bits(buffer.cpu(), before[name], name)
    assert_same_bits(block(x[:, 6:]).cpu(), expected[:, 6:].cpu())


def test_the_whole_model_rolls_back_and_refuses_to_overflow(backend, tmp_path):
    model = models.load(save("llama3", tmp_path), 2, 8, device=backend.device, batch_invariant=True)
    expected = model(TOKENS[:, :8])
    with pytest.raises(ValueError, match="overflow"):
        model(TOKENS[:, :1])
    with pytest.raises(ValueError, match="cannot roll back 9"):
        model.rollback_kv_cache(9)
    model.rollback_kv_cache(3)
    with pytest.raises(ValueError, match="from 0 to 95, got 96"):
        model(torch.tensor([[0], [96]]))
    assert_same_bits(model(TOKENS[:, 5:8]).cpu(), expected[:, 5:].cpu())

    with pytest.raises(RuntimeError, match="load_weights first"):
        models.Decoder(dataclasses.replace(model.config, layers=1), 2, device=backend.device)(TOKENS)
