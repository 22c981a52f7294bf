"""examples/continuous_batching.py."""

import re

import pytest
import torch

from decodeops import models
from examples import continuous_batching as example
from support import backends
from support.models import random_model, random_tokens, real_checkpoint, save


def requests(temperature=0.0):
    lengths = [(45, 6), (1, 20), (16, 1), (30, 9), (3, 14), (17, 4), (2, 12)]
    return [
        example.Request(random_tokens(prompt, seed=seed).tolist(), new, temperature, seed)
        for seed, (prompt, new) in enumerate(lengths)
    ]


@backends.on_public_ops
@pytest.mark.parametrize("family", ["qwen2-yarn", "qwen2-window", "qwen3", "llama3"])
def test_each_token_is_as_likely_as_any_to_transformers(backend, tmp_path, family):
    """Pages are so few that requests wait and reuse them, and prompts are longer than the budget."""
    server = example.Server(models.Checkpoint(save(family, tmp_path)), backend.device, pages=9, budget=20)
    server.model.cache.fill_(torch.nan)
    given, exact = requests(), random_model(family)
    served = list(server.serve(given))
    assert served != given
    assert sorted(served, key=given.index) == given
    assert sorted(server.free_pages) == list(range(9))
    assert bool(server.graphs) == (backend.device == "cuda")
    for request in served:
        assert len(request.answer) == request.max_new_tokens
        logits = exact(torch.tensor([request.prompt + request.answer])).logits[
            0, len(request.prompt) - 1 : -1
        ]
        assert (logits.amax(dim=1) - logits[range(len(logits)), request.answer]).max() < 0.15


@backends.on_public_ops
def test_a_requests_draws_follow_its_seed_in_any_batch(backend, tmp_path):
    server = example.Server(models.Checkpoint(save("qwen2", tmp_path)), backend.device, pages=9, budget=20)
    together, alone = requests(temperature=1000), requests(temperature=1000)
    list(server.serve(together))
    list(server.serve(alone[4:5]))
    assert alone[4].answer == together[4].answer != together[1].answer[:14]
    with pytest.raises(ValueError, match="at most 144 tokens"):
        next(server.serve([example.Request([1] * 140, 5)]))


def test_the_program_answers(capsys):
    example.main(["What is the capital of France?", "--model", real_checkpoint().name])
    assert capsys.readouterr().out.endswith("\nThe capital of France is Paris.\n\n")


def test_it_needs_only_public_names():
    source = (backends.ROOT / "examples" / "continuous_batching.py").read_text()
    assert set(re.findall(r"\bmodels\.(\w+)", source)) | {"Rotary"} <= set(models.__all__)
    assert set(re.findall(r"\bdecodeops\.(\w+)", source)) <= set(example.decodeops.__all__)
