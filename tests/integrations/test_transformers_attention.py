"""`attn_implementation="decodeops"` gives the logits of transformers' eager attention, on our ops."""

import collections
import copy
import importlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import backends
from support.models import SIZES, random_tokens, randomised

transformers = pytest.importorskip("transformers")
importlib.import_module("decodeops.integrations.transformers")

WINDOWED = {"sliding_window": 5, "head_dim": 32}
FAMILIES = {
    "llama": {},
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},  # Sinks, and no SDPA
    "llama4_text": {"attention_chunk_size": 4, "head_dim": 32, "intermediate_size_mlp": 64, "moe_layers": []},
    "bloom": {},  # Its attention is its own code, which takes additive masks
}
PROMPTS = random_tokens(3, 7)
MASKS = {
    "none": torch.ones(3, 7, dtype=torch.int64),
    "left": (torch.arange(7) >= torch.tensor([[0], [3], [6]])).long(),
    "holes": torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 0, 1, 1], [1, 0, 1, 0, 1, 0, 1]]),
}
STEPS = 4


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "decodeops":
            self.calls[op._opname] += 1
        return op(*args, **kwargs or {})


def pair(family, device, dtype=torch.float32):
    """The same model with our attention, and with eager attention."""
    stock = randomised(family, **SIZES, **FAMILIES[family], pad_token_id=0, attn_implementation="eager")
    config = copy.deepcopy(stock.config)
    ours = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="decodeops").eval()
    ours.load_state_dict(stock.state_dict())
    return ours.to(device, dtype), stock.to(device, dtype)


def generated_logits(model, mask, **options):
    out = model.generate(
        PROMPTS.to(model.device),
        attention_mask=MASKS[mask].to(model.device),
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    return torch.stack(out.logits)


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=2e-4, atol=2e-4)


@backends.on_public_ops
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", ["none", "left"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_every_step_runs_on_flash_decode(backend, family, mask, cache):
    ours, stock = pair(family, backend.device)
    with OurOps() as ops:
        logits = generated_logits(ours, mask, cache_implementation=cache)
    assert_close(logits, generated_logits(stock, mask))
    assert set(ops.calls) == {"flash_decode"}
    assert ops.calls["flash_decode"] >= 2 * (STEPS if mask == "left" else STEPS - 1)


@backends.on_public_ops
@pytest.mark.parametrize(
    ("family", "mask", "cache"),
    [("llama", "holes", "static"), ("gemma2", "holes", "dynamic"), ("llama4_text", "left", "dynamic")],
)
def test_one_token_takes_any_mask_as_a_page_table(backend, family, mask, cache):
    ours, stock = pair(family, backend.device)
    with OurOps() as ops:
        logits = generated_logits(ours, mask, cache_implementation=cache)
    assert_close(logits, generated_logits(stock, mask))
    assert ops.calls["gqa_paged_decode"] >= STEPS - 1


@pytest.mark.parametrize(("family", "mask"), [("gpt_oss", "holes"), ("bloom", "none"), ("bloom", "left")])
def test_what_sdpa_cannot_compute_stays_eager(family, mask):
    ours, stock = pair(family, "cpu")
    assert_close(generated_logits(ours, mask), generated_logits(stock, mask))


@backends.on_public_ops
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_prompt_in_chunks(backend, family):
    """The first chunk of one row is all padding."""
    ours, stock = pair(family, backend.device)
    tokens, mask = PROMPTS.to(backend.device), MASKS["left"].to(backend.device)
    cache = transformers.DynamicCache(config=ours.config)
    with torch.no_grad(), OurOps() as ops:
        parts = [
            ours(tokens[:, start:end], mask[:, :end], past_key_values=cache).logits
            for start, end in [(0, 4), (4, 7)]
        ]
        assert_close(torch.cat(parts, dim=1)[mask == 1], stock(tokens, mask).logits[mask == 1])
    assert ops.calls == {"flash_decode": 4}


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": MASKS["left"].flip(1)},
        {"attention_mask": torch.randn(3, 1, 7, 7, generator=torch.Generator().manual_seed(0))},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False},
        {"attention_mask": MASKS["left"], "is_causal": False},
    ],
    ids=["right-padded", "custom", "packed", "bidirectional"],
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_other_masks_go_to_sdpa(family, inputs):
    ours, stock = pair(family, "cpu")
    stock.set_attn_implementation("sdpa")
    with torch.no_grad(), OurOps() as ops:
        assert_close(ours(PROMPTS, **inputs).logits, stock(PROMPTS, **inputs).logits)
    assert not ops.calls


def test_a_model_can_still_be_trained():
    gradients = []
    for model in pair("llama", "cpu"):
        model.requires_grad_()(PROMPTS, MASKS["left"]).logits[:, -1].sum().backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_sparse_attention_is_refused():
    attend, heads = transformers.AttentionInterface()["decodeops"], torch.ones(1, 1, 1, 8)
    with pytest.raises(ValueError, match="sparse attention of Identity, which passes indices"):
        attend(torch.nn.Identity(), heads, heads, heads, None, indices=torch.zeros(1, 1, 1))


def recording_backend(graphs):
    torch.compiler.reset()

    def backend(graph, inputs, **options):
        graphs.append(graph.code)
        return graph

    return backend


@backends.on_public_ops
@pytest.mark.parametrize(("family", "mask"), [("llama", "none"), ("llama", "left"), ("gemma2", "left")])
def test_generate_compiles_a_step_over_a_static_cache(backend, family, mask):
    ours, stock = pair(family, backend.device)
    graphs = []
    config = transformers.CompileConfig(fullgraph=True, backend=recording_backend(graphs), mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    assert_close(generated_logits(ours, mask, **options), generated_logits(stock, mask))
    assert graphs
    assert len(graphs) == 1 or family == "gemma2"  # Whose cache counts in Python
    assert all(code.count("decodeops.flash_decode") == 2 for code in graphs)


@backends.on_public_ops
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_forward_pass_compiles_with_its_mask(backend, family):
    ours, stock = pair(family, backend.device)
    graphs = []
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=recording_backend(graphs))
    assert_close(generated_logits(ours, "left"), generated_logits(stock, "left"))
    assert graphs[-1].count("decodeops.gqa_paged_decode") == 2


@pytest.mark.cuda
@pytest.mark.parametrize("mask", ["none", "left", "holes"])
def test_generate_replays_cuda_graphs(mask):
    torch.compiler.reset()
    ours, stock = pair("llama", "cuda")
    for _ in range(2):
        logits = generated_logits(ours, mask, cache_implementation="static", disable_compile=False)
        assert_close(logits, generated_logits(stock, mask))


@backends.on_public_ops
def test_in_bf16_it_is_as_close_to_fp32_as_eager_attention(backend):
    tokens, mask = PROMPTS.to(backend.device), MASKS["left"].to(backend.device)
    models = *pair("llama", backend.device, torch.bfloat16), pair("llama", backend.device)[1]
    with torch.no_grad():
        ours, stock, exact = (model(tokens, mask).logits[mask == 1] for model in models)
    assert (ours - exact).norm() < 1.2 * (stock - exact).norm()
