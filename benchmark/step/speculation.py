"""Prompt-lookup speculation on a real model as stored, for one prompt at a time."""

import statistics
from collections.abc import Iterator

from benchmark.step.results import Speculated
from benchmark.step.workload import REPEATS
from decodeops import models

DEVICE = "cuda"
MAX_LENGTH, MAX_NEW_TOKENS = 1024, 128
TEXT = (
    "The old lighthouse stands on a rock two miles from the harbour. It was built in 1874, after three ships "
    "were lost in a single winter. For a hundred years a keeper climbed its stairs every evening to light "
    "the lamp, and every morning he wrote the weather in a small green book. Supplies came by boat on the "
    "first Monday of each month, unless the sea was too rough. Today the lamp runs by itself, and the rooms "
    "below it hold a museum. Visitors can read the green books, look through the great lens, and watch the "
    "seals that sleep on the rocks at low tide."
)
PROMPTS = {
    "Repeat a text": f"Repeat the following text exactly, word for word:\n\n{TEXT}",
    "Write a story": "Write a short story about a robot who learns to paint.",
}


def _generate(
    model: models.Decoder, prompt: list[int], speculation: models.Speculation | None
) -> models.Generation:
    generation = models.Generation(model, [prompt], MAX_NEW_TOKENS, speculation=speculation)
    for _ in generation:
        pass
    return generation


def _compare(model: models.Decoder, name: str, prompt: list[int]) -> Speculated:
    plain, drafting = (
        [_generate(model, prompt, speculation) for _ in range(REPEATS)]
        for speculation in (None, models.Speculation())
    )
    accepted, drafted = drafting[0].draft_counts()
    return Speculated(
        name,
        model.blocks[0].batch_invariant,
        tokens=len(drafting[0].tokens[0]),
        plain_tokens_per_second=statistics.median(each.tokens_per_second for each in plain),
        tokens_per_second=statistics.median(each.tokens_per_second for each in drafting),
        accepted=accepted,
        drafted=drafted,
        same_tokens=all(each.tokens == plain[0].tokens for each in plain + drafting),
    )


def comparisons(checkpoint: models.Checkpoint) -> Iterator[Speculated]:
    tokenizer = checkpoint.tokenizer()
    prompts = {name: models.encode_prompt(tokenizer, text) for name, text in PROMPTS.items()}
    modes = [
        models.load(checkpoint, max_length=MAX_LENGTH, device=DEVICE, batch_invariant=invariant)
        for invariant in (True, False)
    ]
    for model in modes:
        _generate(model, prompts["Repeat a text"], models.Speculation())
    for name, prompt in prompts.items():
        for model in modes:
            yield _compare(model, name, prompt)
