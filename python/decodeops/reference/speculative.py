"""Drafts for speculative decoding."""

import torch
from torch import Tensor


def find_candidate_draft(history: Tensor, seq_lens: Tensor, ngram: int = 3, max_draft: int = 5) -> Tensor:
    """What followed the latest earlier occurrence of each row's last `ngram` tokens, padded with -1."""
    drafts = history.new_full((len(history), max_draft), -1, dtype=torch.int32)
    for draft, row, length in zip(drafts, history, seq_lens.tolist(), strict=True):
        if not ngram < length <= len(row):
            continue
        tokens = row[:length]
        starts = (tokens[:-1].unfold(0, ngram, 1) == tokens[-ngram:]).all(dim=1).nonzero()
        if len(starts) > 0:
            followers = tokens[int(starts[-1]) + ngram :][:max_draft]
            is_id = (followers >= 0) & (followers <= torch.iinfo(torch.int32).max)
            draft[: len(followers)] = followers.where(is_id, -1)
    return drafts
