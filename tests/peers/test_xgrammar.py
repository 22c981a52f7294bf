"""`apply_token_bitmask` under masks that XGrammar makes."""

import itertools
import re

import pytest
import torch

from support.tensors import FLOATS, Random, assert_same_bits, short_name

xgrammar = pytest.importorskip("xgrammar")

PIECES = ["".join(letters) for size in (1, 2, 3) for letters in itertools.product("01ab-", repeat=size)]
END = len(PIECES)
COLUMNS = END + 10  # Heads are often padded past their tokenizer
PATTERN = "[01]{2,4}-[ab]{3}"


def matchers(count):
    tokenizer = xgrammar.TokenizerInfo([*PIECES, "</s>"], vocab_size=COLUMNS, stop_token_ids=[END])
    grammar = xgrammar.GrammarCompiler(tokenizer, max_threads=1).compile_regex(PATTERN)
    return [xgrammar.GrammarMatcher(grammar) for _ in range(count)]


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("indices", [None, [3, 0]], ids=["all-rows", "some-rows"])
def test_it_masks_what_xgrammar_does(backend, dtype, indices):
    texts = ["", "01", "0110-", "11-aba"]
    bitmask = xgrammar.allocate_token_bitmask(len(texts), COLUMNS)
    for row, (matcher, text) in enumerate(zip(matchers(len(texts)), texts, strict=True)):
        assert all(matcher.accept_token(PIECES.index(letter)) for letter in text)
        matcher.fill_next_token_bitmask(bitmask, row)

    logits = Random().normal((len(texts), COLUMNS), dtype)
    expected = logits.to(torch.float32, copy=True)
    xgrammar.apply_token_bitmask_inplace(expected, bitmask, indices=indices)
    backend.apply_token_bitmask(logits, bitmask, indices and torch.tensor(indices))
    assert_same_bits(logits, expected.to(dtype))
    assert logits[3].isfinite().nonzero().tolist() == [[END]]


def test_sampling_under_the_masks_follows_the_grammar(backend):
    bitmask, texts = xgrammar.allocate_token_bitmask(1, COLUMNS), set()
    for seed, matcher in enumerate(matchers(4)):
        text = ""
        while not matcher.is_terminated():
            logits = torch.zeros(1, COLUMNS)
            matcher.fill_next_token_bitmask(bitmask)
            backend.apply_token_bitmask(logits, bitmask)
            token = backend.sample(logits, torch.tensor(seed), torch.tensor(len(text))).item()
            assert matcher.accept_token(token)
            text += "" if token == END else PIECES[token]
        assert re.fullmatch(PATTERN, text)
        texts.add(text)
    assert len(texts) > 1
