"""Greedy and sampled generation, with and without speculation."""

import pytest
import torch

import decodeops
from decodeops import models
from decodeops.models import generation as generation_module
from decodeops.models import layout
from support import backends
from support.models import random_model, random_tokens, real_checkpoint, save

on_both = backends.on("reference", "cuda")
each_family = pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
PROMPTS = [random_tokens(length, seed=length).tolist() for length in (1, 40, 7)]
SPECULATIONS = [None, models.Speculation(ngram=1, max_draft=3)]


def small_model(device, batch_size=3, max_length=128, quantize=None, batch_invariant=True, family="qwen3"):
    twin = random_model(family)
    config = models.ModelConfig.from_json(twin.config.to_dict())
    model = models.Decoder(config, batch_size, max_length, device=device, batch_invariant=batch_invariant)
    model.load_weights(twin.state_dict(), quantize=quantize)
    for block in model.blocks:
        block.k_cache.fill_(torch.nan)
        block.v_cache.fill_(torch.nan)
    return model


def greedy(model, prompt, count):
    """With `forward` alone."""
    model.clear_kv_cache()
    tokens = [int(model(torch.tensor([prompt]))[0, -1].argmax())]
    while len(tokens) < count:
        tokens.append(int(model(torch.tensor([tokens[-1:]]))[0, -1].argmax()))
    return tokens


@on_both
@each_family
def test_a_batch_gives_each_prompt_its_own_greedy_tokens(backend, family):
    alone, model = (small_model(backend.device, rows, family=family) for rows in (1, 4))
    expected = [greedy(alone, prompt, 24) for prompt in PROMPTS]
    assert models.generate(model, PROMPTS, 24) == expected
    for count in (1, 2, 3):
        assert models.generate(model, PROMPTS[::-1], count) == [row[:count] for row in expected[::-1]]


@on_both
@pytest.mark.parametrize("speculation", SPECULATIONS, ids=["plain", "speculative"])
def test_every_token_is_the_best_by_transformers_up_to_rounding(backend, speculation, monkeypatch):
    monkeypatch.setattr(generation_module, "PREFILL_CHUNK", 33)
    model, twin = small_model(backend.device, batch_invariant=False), random_model("qwen3")
    prompts = [*PROMPTS[:2], random_tokens(70).tolist()]
    for prompt, new in zip(
        prompts, models.generate(model, prompts, 20, speculation=speculation), strict=True
    ):
        logits = twin(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        shortfalls = logits.amax(dim=1) - logits[range(20), new]
        assert shortfalls.max() < 0.1 * logits.std()  # A wrong token would fall short by about 2.5 of these


@on_both
def test_sampled_tokens_are_those_of_the_op_with_or_without_speculation(backend):
    model, filters = (
        small_model(backend.device, 2),
        {"temperature": 1.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
    )
    sampling, prompts, count = models.Sampling(seed=5, **filters), [PROMPTS[2]] * 2, 48
    tokens = models.generate(model, prompts, count, sampling=sampling)
    assert tokens[0] != tokens[1]

    generation = models.Generation(model, prompts, count, sampling=sampling, speculation=SPECULATIONS[1])
    list(generation)
    assert generation.tokens == tokens
    accepted, drafted = generation.draft_counts()
    assert 0 < accepted < drafted

    model.clear_kv_cache()
    logits = model(torch.tensor(prompts))[:, -1]
    for position, new in enumerate(torch.tensor(tokens).T[:8], start=len(prompts[0])):
        seeds = torch.tensor([5, 6], device=backend.device)
        assert decodeops.sample(logits, seeds, position, **filters).tolist() == new.tolist()
        logits = model(new[:, None])[:, -1]


@on_both
@pytest.mark.parametrize(
    ("family", "quantize"),
    [("qwen3", None), ("qwen3", "int4"), ("qwen3", "nvfp4"), ("qwen3-moe", None), ("qwen2-window", None)],
)
def test_speculation_gives_exactly_the_plain_tokens(backend, family, quantize):
    count, speculation = 40, SPECULATIONS[1]
    max_length = 40 + count + speculation.max_draft  # Not a slot to spare
    model = small_model(backend.device, 3, max_length, quantize, family=family)
    generation = models.Generation(model, PROMPTS, count, speculation=speculation)
    pieces = list(generation)
    assert [[token for piece in pieces for token in piece[row]] for row in range(3)] == generation.tokens
    accepted, drafted = generation.draft_counts()
    assert 0 < accepted < drafted
    assert generation.tokens == models.generate(model, PROMPTS, count)


@on_both
@pytest.mark.parametrize("speculation", SPECULATIONS, ids=["plain", "speculative"])
def test_each_row_stops_at_its_own_end_token(backend, speculation):
    model = small_model(backend.device)
    whole = models.generate(model, PROMPTS, 24)
    ends = {whole[0][0], whole[1][9]}
    lengths = [next((i + 1 for i, token in enumerate(row) if token in ends), 24) for row in whole]
    assert len(set(lengths)) > 1
    stopped = models.generate(model, PROMPTS, 24, end_tokens=ends, speculation=speculation)
    assert stopped == [row[:length] for row, length in zip(whole, lengths, strict=True)]


@on_both
def test_a_text_that_never_repeats_itself_takes_no_step_with_drafts(backend, monkeypatch):
    model, sampling = small_model(backend.device), models.Sampling(temperature=1e30)
    generation = models.Generation(
        model, [[1, 2, 3]], 40, sampling=sampling, speculation=models.Speculation()
    )
    monkeypatch.setitem(generation._steps, True, lambda: pytest.fail("a step drafted"))
    list(generation)
    assert generation.tokens == models.generate(model, [[1, 2, 3]], 40, sampling=sampling)


@on_both
def test_smollm2_repeats_a_text_in_few_steps(backend):
    checkpoint = real_checkpoint()
    tokenizer, text = (
        checkpoint.tokenizer(),
        "The lighthouse keeper counted eleven ships before the fog came in.",
    )
    prompt = tokenizer.encode(f"{text}\n{text}\nThe lighthouse")
    model = models.load(checkpoint, 1, 128, device=backend.device, batch_invariant=True)
    generation = models.Generation(model, [prompt], 10, speculation=models.Speculation())
    list(generation)
    assert text.removeprefix("The lighthouse").startswith(tokenizer.decode(generation.tokens[0]))
    assert generation.steps == 1
    assert generation.draft_counts() == (10, 10)
    assert generation.tokens == models.generate(model, [prompt], 10)


@pytest.mark.parametrize(
    ("prompts", "count", "speculation", "message"),
    [
        ([], 1, None, "from 1 to 3 prompts, got 0"),
        ([[1]] * 4, 1, None, "from 1 to 3 prompts, got 4"),
        ([[1], []], 1, None, "at least one token"),
        ([[1, -1]], 1, None, "from 0 to 95, got -1"),
        (["text"], 1, None, "token ids must be"),
        (torch.ones(1, 2, dtype=torch.int64), 1, None, "must be Python ints"),
        ([[1]], 0, None, "max_new_tokens must be at least 1"),
        ([[1] * 129], 1, None, "a prompt of 129 tokens, with 1 new ones, does not fit a KV cache of 128"),
        ([[1] * 120], 4, models.Speculation(), "and a draft of 5"),
        ([[1]], 1, models.Speculation(max_draft=0), "max_draft of at least 1"),
    ],
)
def test_bad_requests_are_refused(prompts, count, speculation, message):
    with pytest.raises(ValueError, match=message):
        models.generate(small_model("cpu"), prompts, count, speculation=speculation)


def test_a_model_that_was_loaded_in_inference_mode_runs_outside_it(tmp_path):
    expected = models.generate(models.load(save("qwen2", tmp_path), 1, 16, device="cpu"), [[1, 2]], 3)
    with torch.inference_mode():
        model = models.load(tmp_path, 1, 16, device="cpu")
    assert models.generate(model, [[1, 2]], 3) == expected


def test_a_prompt_that_overflows_float16_is_refused(tmp_path):
    model = models.load(save("qwen2", tmp_path), 1, 16, device="cpu", dtype=torch.float16)
    assert len(models.generate(model, [[1, 2]], 3)[0]) == 3
    model.blocks[0].down.weight.mul_(6e4)
    with pytest.raises(ValueError, match="overflow float16: load the model in bfloat16"):
        models.generate(model, [[1, 2]], 3)


@on_both
@pytest.mark.parametrize("sampling", [None, models.Sampling(top_k=3)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("speculation", SPECULATIONS, ids=["plain", "speculative"])
def test_logits_that_stop_being_finite_end_a_generation(backend, speculation, sampling, tmp_path):
    options = {"device": backend.device, "dtype": torch.float16, "batch_invariant": True}
    model, prompts = models.load(save("qwen3", tmp_path), 2, 64, **options), [PROMPTS[0], PROMPTS[2]]
    settings = {"speculation": speculation, "sampling": sampling}
    right = models.generate(model, prompts, 12, **settings)
    seen = {*prompts[0], *prompts[1], *right[0]}
    last = next(i for i in range(3, 11) if right[1][i] not in {*seen, *right[1][:i]})
    model.embedding[right[1][last]] = torch.inf  # As when its activations overflow

    generation = models.Generation(model, prompts, 12, **settings)
    for _ in range(2):
        with pytest.raises(
            ValueError, match=f"prompt 1, after {last + 1} new tokens, are not finite.*float16"
        ):
            list(generation)
    assert generation.tokens[1] == right[1][: last + 1]
    # A row that has ended steps on, and what it computes then is no failure.
    ended = models.generate(model, prompts, 12, end_tokens=[right[1][last]], **settings)
    assert ended == [right[0], right[1][: last + 1]]


@on_both
def test_seeds_take_all_64_bits(backend):
    model, prompt = small_model(backend.device, 2), PROMPTS[2]

    def draw(seed, rows=1):
        return models.generate(model, [prompt] * rows, 6, sampling=models.Sampling(temperature=9, seed=seed))

    assert draw(2**64 - 1, rows=2) == draw(2**64 - 1) + draw(0)
    assert draw(2**63 - 1, rows=2)[1:] == draw(2**63) != draw(0)
    model.clear_kv_cache()
    logits = model(torch.tensor([prompt] * 2))[:1, -1]
    assert decodeops.sample(logits, 2**63 + 5, len(prompt), temperature=9).tolist() == draw(2**63 + 5)[0][:1]
    with pytest.raises(ValueError, match="seed must be from 0 to 2"):
        models.Sampling(seed=2**64)


def test_weights_that_hold_nan_are_named(tmp_path):
    model = models.load(save("qwen2", tmp_path), 1, 16, device="cpu", dtype=torch.bfloat16)
    model.blocks[0].down.weight[3, 5] = torch.nan
    with pytest.raises(ValueError, match=r"not finite: the weights hold NaN or infinity$"):
        models.generate(model, [[1, 2]], 3)


@pytest.mark.parametrize(
    "changes", [{"prompts": [1, 2]}, {"end_tokens": 2}, {"speculation": True}, {"sampling": 0.7}]
)
def test_arguments_of_another_type_are_named(changes):
    with pytest.raises(TypeError, match=next(iter(changes))):
        models.generate(small_model("cpu"), **{"prompts": [[1]], "max_new_tokens": 2} | changes)


def test_a_generation_notices_that_its_cache_was_taken():
    model = small_model("cpu")
    generation = models.Generation(model, PROMPTS, 8)
    models.generate(model, [[1]], 1)
    with pytest.raises(RuntimeError, match="something else has used"):
        list(generation)


@pytest.mark.cuda
@pytest.mark.parametrize("speculation", SPECULATIONS, ids=["plain", "speculative"])
@each_family
def test_steps_are_replayed_and_read_in_bulk(family, speculation, monkeypatch):
    model = small_model("cuda", family=family)
    generation = models.Generation(model, PROMPTS[:1], 100, speculation=speculation)
    monkeypatch.setattr(model, "step", lambda *args: pytest.fail("a step ran outside the graph"))
    reads = len(list(generation))
    assert len(generation.tokens[0]) == 100
    assert reads < 100 / 4


@pytest.mark.cuda
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_loading_keeps_no_more_than_the_weights_and_the_cache(quantize):
    config = models.ModelConfig(4096, 1024, 4096, layers=4, heads=8, kv_heads=2, head_size=128)
    shapes = {layout.EMBEDDING: (4096, 1024), "lm_head.weight": (4096, 1024), layout.FINAL_NORM: (1024,)}
    for index in range(config.layers):
        shapes |= layout.block_shapes(config, layout.block_prefix(index))
    tensors = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    int4_share = (4 + (16 + 8) / 128) / 16  # A code, and a part of a scale and a zero point
    weights = sum(
        t.nbytes * (int4_share if quantize and "proj" in name else 1) for name, t in tensors.items()
    )
    cache = config.layers * 2 * 1024 * config.kv_heads * config.head_size * 2

    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    model = models.Decoder(config, 1, 1024, device="cuda")
    model.load_weights(tensors, quantize=quantize)
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] - before < 1.1 * (weights + cache)


@pytest.mark.cuda
def test_memory_is_flat_over_10000_tokens():
    generation = models.Generation(small_model("cuda", 1, 10240), PROMPTS[:1], 10000)
    usage = [(torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) for _ in generation]
    assert len(generation.tokens[0]) == 10000
    assert all(allocated <= usage[0][0] and reserved <= usage[1][1] for allocated, reserved in usage)
