"""verify_tree_sampling keeps the target's distribution. The seeds are fixed, so no test here is flaky.

The kernel gives the reference's tokens exactly, and the reference is too slow for many trials.
"""

import itertools

import pytest
import torch

from cases import trees
from support import backends
from support.fit import chi_squared_p_value
from support.tensors import Copier, Random, assert_same_bits

SIGNIFICANCE = 1e-3

# The root offers tokens 0, 2 and 0 again. After 0 come 1 and 3, and after 2 comes 2.
TREE = {
    "candidates": [9, 0, 2, 0, 1, 3, 2],
    "next_token": [1, 4, 6, -1, -1, -1, -1],
    "next_sibling": [-1, 2, 3, -1, 5, -1, -1],
}
NODE_AFTER = {(): 0, (0,): 1, (2,): 2, (0, 1): 4, (0, 3): 5, (2, 2): 6}


def p_value(counts, probs):
    return chi_squared_p_value(counts, probs.double() * counts.sum())


def trials(backend, tree, probs, count, vary, **thresholds):
    """The tokens of `count` verifications of one tree, padded with -1."""
    tree = {name: torch.tensor(row) for name, row in tree.items()} | {"target_probs": probs}
    args = {name: row.expand(count, *row.shape) for name, row in Copier(backend.device)(tree).items()}
    for name in ("seeds", "offsets"):
        args[name] = torch.arange(count, device=backend.device) * (name == vary)
    predicts, path, _ = backend.verify_tree_sampling(**args, depth=2, **thresholds)
    return predicts[path].where(path >= 0, -1).cpu()


def fit_of_sequences(backend, vary, **thresholds):
    """A sequence ends with its first token that was not drafted, and has the product of its probabilities."""
    probs = Random().uniform((7, 4), 0.4, 1).double()
    probs /= probs.sum(dim=1, keepdim=True)
    count = 10**6 if backend.name == "cuda" else 2500
    tokens = trials(backend, TREE, probs.float(), count, vary, **thresholds)

    counts, chances = [], []
    for drafted, last in itertools.product(NODE_AFTER, range(4)):
        if (sequence := (*drafted, last)) not in NODE_AFTER:
            counts.append((tokens == torch.tensor([*sequence, -1, -1][:3])).all(dim=1).sum())
            chances.append(probs[[NODE_AFTER[sequence[:i]] for i in range(len(sequence))], sequence].prod())
    assert sum(counts) == count
    return p_value(torch.stack(counts), torch.stack(chances))


@backends.on_kernels
@pytest.mark.parametrize("vary", ["seeds", "offsets"])
def test_sequences_are_distributed_as_the_targets_own(backend, vary):
    assert fit_of_sequences(backend, vary) > SIGNIFICANCE


@backends.on_kernels
def test_the_fit_notices_a_lenient_threshold(backend):
    assert fit_of_sequences(backend, "seeds", threshold_acc=0.85) < SIGNIFICANCE**2


@backends.on_kernels
def test_the_far_tail_gets_its_share(backend):
    """Most tokens are too improbable to change an fp32 sum that holds the likely ones."""
    vocabulary, count, tail = (151936, 400_000, 2**-26) if backend.name == "cuda" else (640, 2500, 2**-13)
    probs = torch.full((vocabulary,), tail)
    probs[:2] = (1 - tail * (vocabulary - 2)) / 2
    chain = {"candidates": [9, 0], "next_token": [1, -1], "next_sibling": [-1, -1]}
    first = trials(backend, chain, probs.expand(2, -1), count, "seeds")[:, 0]

    bins = 2 + torch.arange(vocabulary) * 16 // vocabulary
    bins[:2] = torch.arange(2)
    assert p_value(bins[first].bincount(minlength=18), bins.bincount(probs.double())) > SIGNIFICANCE


def test_a_tree_does_not_feel_the_rest_of_the_batch(backend):
    """Nor how many blocks share its row, which follows from the batch's size."""
    args = trees.sampling(Random(), batch=3, nodes=4, vocabulary=21000)
    predicts, _, count = backend.verify_tree_sampling(**args)
    for rows in ([2], [1, 2, 0] * (100 if backend.name == "cuda" else 5)):
        chosen = {name: value if name == "depth" else value[rows] for name, value in args.items()}
        assert_same_bits(
            backend.verify_tree_sampling(**chosen)[::2], (predicts.view(3, 4)[rows].flatten(), count[rows])
        )
