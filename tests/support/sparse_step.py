"""One decode step of a sparse latent layer in an engine's caches, and what it must give."""

import torch

import decodeops
from support import deepseek, masked_models, whole_steps
from support.tensors import BF16, E4M3, Random

PAGE, PAGES, TOP_K, LENGTHS = 64, 16, 128, (5, 130, 200)


def write_model(folder, **changes):
    model = masked_models.MODELS["sparse"]
    config = model.config | {"index_topk": TOP_K} | changes
    return masked_models.write_config(model._replace(config=config), folder / "sparse")


class SparseStep:
    """Each request's last `width` tokens are its queries."""

    def __init__(self, width=1):
        random, tokens = Random("sparse"), width * len(LENGTHS)
        self.table = (random.permutation(PAGES - 1)[: 4 * len(LENGTHS)] + 1).view(-1, 4).int()
        self.slots = (self.table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
        self.seen = [
            row[: length - later]
            for row, length in zip(self.slots, LENGTHS, strict=True)
            for later in reversed(range(width))
        ]
        self.new_slots = torch.stack([slots[-1] for slots in self.seen])
        self.keys = random.integers((PAGES * PAGE, 128), -7, 8).to(BF16)  # Exact in FP8
        self.latents = random.normal((PAGES * PAGE, 576), BF16)
        self.index_q, self.weights = random.normal((tokens, 32, 128)).to(E4M3), random.normal((tokens, 32))
        self.q = random.normal((tokens, deepseek.HEADS, 576), BF16)

    def fill(self, keys, latents):
        slots = torch.arange(PAGES * PAGE)
        decodeops.append_latent(keys.view(len(keys), -1), self.keys, None, slots, power_of_two=True)
        decodeops.append_latent(latents, *self.latents.split([512, 64], dim=1), slots)

    def assert_attends_to_the_best(self, out, scale, is_packed):
        expected = []
        for slots, index_q, weights, q in zip(self.seen, self.index_q, self.weights, self.q, strict=True):
            logits = weights @ (index_q.float() @ self.keys[slots].float().T).relu()
            rows = self.latents[slots[logits.topk(min(TOP_K, len(slots))).indices]].float()
            expected.append((scale * q.float() @ rows.T).softmax(dim=1) @ rows[:, :512])
        whole_steps.assert_close_in_norm(out, expected, 2**-3 if is_packed else 2**-7)
