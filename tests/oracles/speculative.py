"""Drafts are exact. This search shares no code with the reference."""

import torch

from oracles.expected import Expected


def _followers(tokens, ngram):
    for end in range(len(tokens) - 1, ngram - 1, -1):
        if tokens[end - ngram : end] == tokens[-ngram:]:
            return tokens[end:]
    return []


def find_candidate_draft(history, seq_lens, ngram=3, max_draft=5):
    drafts = torch.full((len(history), max_draft), -1)
    for draft, row, length in zip(drafts, history.tolist(), seq_lens.tolist(), strict=True):
        followers = _followers(row[:length], ngram)[:max_draft]
        draft[: len(followers)] = torch.tensor(followers)
    return (Expected("drafts", drafts, torch.int32),)


ORACLES = {"find_candidate_draft": find_candidate_draft}
