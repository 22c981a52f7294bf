"""Sweeps of the ops that choose, draft and verify tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from benchmark.cases.sampling import VOCABULARY
from benchmark.sweep.inputs import bits, ceil_div, filled, integers, normal, shuffled
from benchmark.sweep.plan import Arguments, Option, Problem, Sweep, cast, counts, given, near

NODES = 16


def _logits(rows: int, vocabulary: int = VOCABULARY) -> Problem:
    return Problem({"logits": normal(rows, vocabulary, dtype=torch.float32).mul_(2)})


def _randomness(rows: int) -> Arguments:
    return {"seeds": torch.arange(rows), "offsets": torch.arange(rows)}


def _sample(rows: int, vocabulary: int = VOCABULARY, **filters: float) -> Problem:
    settings = {name: filled(value, rows) for name, value in filters.items()}
    return Problem(_logits(rows, vocabulary).arguments | _randomness(rows) | settings)


def _renorm(rows: int, vocabulary: int = VOCABULARY) -> Problem:
    probs = _logits(rows, vocabulary).arguments["logits"].softmax(dim=-1)
    return Problem({"probs": probs, "top_p": filled(0.9, rows)})


def _mask(rows: int, vocabulary: int = VOCABULARY) -> Problem:
    return Problem(_logits(rows, vocabulary).arguments | {"bitmask": bits(rows, ceil_div(vocabulary, 32))})


def _history(rows: int, length: int = 8192, ngram: int = 3) -> Problem:
    return Problem({"history": integers(100, rows, length), "seq_lens": filled(length, rows), "ngram": ngram})


def _search(rows: int, nodes: int = NODES) -> Problem:
    """A chain of drafts."""
    drafts = torch.arange(nodes - 1).repeat(rows, 1)
    lengths = {"seq_lens": filled(2048, rows), "top_k": 1}
    return Problem({"parent_list": drafts - 1, "selected_index": drafts} | lengths)


def _chain(rows: int, nodes: int) -> Arguments:
    """Node i holds token i. Up to 4 drafts are accepted."""
    node = torch.arange(nodes).repeat(rows, 1)
    links = {"next_token": (node + 1).where(node < nodes - 1, -1), "next_sibling": filled(-1, rows, nodes)}
    return {"candidates": node, "depth": 4} | links


def _greedy_tree(rows: int, nodes: int = NODES) -> Problem:
    chain = _chain(rows, nodes)
    return Problem(chain | {"target_tokens": chain["candidates"] + 1})


def _sampled_tree(rows: int, vocabulary: int = VOCABULARY) -> Problem:
    probs = normal(rows, 5, vocabulary, dtype=torch.float32).softmax(dim=-1)
    return Problem(_chain(rows, 5) | _randomness(rows) | {"target_probs": probs})


def _segments(rows: int, length: int = 32768) -> Problem:
    starts, length_bytes = torch.arange(rows + 1), ceil_div(length, 8)
    tensors = {"out": bits(rows * length_bytes, dtype=torch.uint8), "x": normal(rows * length) > 0}
    return Problem(tensors | {"x_indptr": starts * length, "out_indptr": starts * length_bytes})


_BF16: dict[str, Option] = {"bf16": cast(torch.bfloat16, "logits")}
_DRAWS: dict[str, Option] = {
    **_BF16,
    "temperature": lambda _: {"temperature": filled(0.7)},
    "min_p": lambda _: {"min_p": filled(0.05)},
    "from_probs": lambda plain: {"logits": plain["logits"].softmax(dim=-1), "from_probs": True},
}
_VOCABULARIES = near(32000, 50256, 151664)


def _by_rows(
    op: str,
    make: Callable[..., Problem],
    options: Mapping[str, Option],
    at: Sequence[int],
    variant: str = "",
    **axes: Sequence[int],
) -> Sweep:
    return Sweep(op, make, {"rows": counts(272, min(at)), **axes}, at, options, variant, from_l2=True)


_by_vocabulary = partial(_by_rows, at=(1, 64), vocabulary=_VOCABULARIES)
SWEEPS = [
    _by_vocabulary("argmax", _logits, _BF16),
    _by_vocabulary("sample", _sample, _DRAWS, variant="no filter"),
    _by_vocabulary("sample", partial(_sample, top_p=0.9), _DRAWS, variant="top-p"),
    _by_vocabulary("sample", partial(_sample, top_k=50, top_p=0.9), _DRAWS, variant="top-k and top-p"),
    _by_vocabulary("renorm_probs", _renorm, {"top_k": lambda _: {"top_k": filled(50)}}),
    _by_vocabulary(
        "apply_token_bitmask",
        _mask,
        _BF16 | {"indices": lambda plain: {"indices": shuffled(len(plain["logits"]))}},
    ),
    _by_rows("find_candidate_draft", _history, {}, (32,), length=near(8192), ngram=counts(9)),
    _by_rows("build_tree", _search, {"packed": given(packed=True)}, (32,), nodes=counts(68, 4)),
    _by_rows("verify_tree_greedy", _greedy_tree, {}, (32,), nodes=counts(68, 4)),
    _by_rows("verify_tree_sampling", _sampled_tree, {}, (32,), vocabulary=_VOCABULARIES),
    _by_rows("segment_packbits", _segments, {}, (32,), length=near(32768)),
]
