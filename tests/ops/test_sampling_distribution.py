"""`sample` draws from the right distribution. The emulator is too slow for so many draws."""

import math

import pytest
import torch

import decodeops
from decodeops.reference.philox import philox
from support import backends
from support.fit import chi_squared_p_value
from support.tensors import Random

SIGNIFICANCE = 1e-5


def p_value(counts, probs):
    """An impossible token must never be drawn."""
    assert counts[probs == 0].sum() == 0
    return chi_squared_p_value(counts[probs > 0], counts.sum() * probs[probs > 0] / probs.sum())


def token_counts(row, draws, device, vary="offsets", **settings):
    randomness = {"seeds": 7, "offsets": 7, vary: torch.arange(draws, device=device)}
    tokens = decodeops.sample(row.to(device).expand(draws, -1), **randomness, **settings)
    return tokens.bincount(minlength=len(row)).cpu().double()


def filtered(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    """The distribution, worked out token by token."""
    weights = [math.exp(logit / temperature) for logit in logits]
    likeliest = sorted(range(len(logits)), key=lambda token: -logits[token])[:top_k]
    goal, probs = top_p * sum(weights[token] for token in likeliest), [0.0] * len(logits)
    for token in likeliest:
        if sum(probs) < goal and weights[token] >= min_p * max(weights):
            probs[token] = weights[token]
    return torch.tensor(probs, dtype=torch.float64)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ("0 0", "0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("a4093822 299f31d0", "243f6a88 85a308d3 13198a2e 03707344", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
    ids=["zeros", "pi"],
)
def test_philox_gives_its_published_answers(key, counter, expected):
    key, counter, expected = (
        torch.tensor([int(w, 16) for w in text.split()]) for text in (key, counter, expected)
    )
    assert torch.equal(torch.stack(philox(key, counter)), expected)


@backends.on_public_ops
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7},
        {"top_k": 9},
        {"top_p": 0.6},
        {"min_p": 0.2, "temperature": 1.3},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.8, "min_p": 0.4},
    ],
    ids=lambda settings: "-".join(settings) or "plain",
)
@pytest.mark.parametrize(("from_probs", "vary"), [(False, "offsets"), (True, "seeds")])
def test_goodness_of_fit(backend, settings, from_probs, vary):
    logits, draws = Random().uniform((30,), -1.5, 1.5), 200_000 if backend.name == "cuda" else 20_000
    row = logits.softmax(0) if from_probs else logits
    counts = token_counts(row, draws, backend.device, vary, from_probs=from_probs, **settings)
    assert p_value(counts, filtered(logits.tolist(), **settings)) > SIGNIFICANCE

    slightly_hotter = filtered(logits.tolist(), temperature=1.25 * settings.get("temperature", 1))
    assert p_value(counts, slightly_hotter * (counts > 0)) < SIGNIFICANCE


@backends.on_public_ops
@pytest.mark.parametrize("top_p", [None, 1 - 2**-11])
def test_the_far_tail_gets_its_share(backend, top_p):
    """On a GPU, each token of the tail has a chance of 2^-26, which vanishes when added to 1 in fp32."""
    on_gpu = backend.name == "cuda"
    columns, chance, draws = (151936, 2**-26, 300_000) if on_gpu else (512, 2**-15, 10_000)
    probs = torch.full((columns,), chance, dtype=torch.float64)
    probs[0] = 1
    counts = token_counts(probs.log().float(), draws, backend.device, top_p=top_p)

    last = columns - 1 if top_p is None else math.ceil((top_p * probs.sum() - 1) / chance)
    assert counts[last + 2 :].sum() == 0
    head_and_eighths = [slice(1), *(slice(1 + i * last // 8, 1 + (i + 1) * last // 8) for i in range(8))]
    counts, probs = (torch.stack([x[part].sum() for part in head_and_eighths]) for x in (counts, probs))
    assert p_value(counts, probs) > SIGNIFICANCE
    assert abs(counts[1:].sum() - (expected := draws * probs[1:].sum() / probs.sum())) < 4.5 * expected.sqrt()


@backends.on_public_ops
def test_successive_draws_are_independent(backend):
    logits = torch.zeros(4, device=backend.device).expand(20_000, -1)
    pairs = decodeops.sample(logits, 1, torch.arange(len(logits), device=backend.device)).view(-1, 2).cpu()
    counts = (4 * pairs[:, 0] + pairs[:, 1]).bincount().double()
    assert p_value(counts, torch.ones_like(counts)) > SIGNIFICANCE
