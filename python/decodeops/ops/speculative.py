"""Drafts for speculative decoding."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register


def find_candidate_draft(history: Tensor, seq_lens: Tensor, ngram: int = 3, max_draft: int = 5) -> Tensor:
    """Prompt lookup: guesses that each row goes on as it did the last time that it ended as it does now.

    Args:
        history: int32 or int64 [B, max_length]: each row's tokens so far.
        seq_lens: [B]. What lies past a row's length is not read, and a length outside the row gives no draft.
        ngram: How many of the last tokens must match.
        max_draft: The most tokens to return.

    Returns:
        int32 [B, max_draft]: the tokens after the latest earlier match, padded with -1.
    """
    return torch.ops.decodeops.find_candidate_draft.default(history, seq_lens, ngram, max_draft)


def _find_candidate_draft_fake(
    history: Tensor, seq_lens: Tensor, ngram: int = 3, max_draft: int = 5
) -> Tensor:
    return history.new_empty((history.shape[0], max_draft), dtype=torch.int32)


register("find_candidate_draft", _find_candidate_draft_fake, reference.find_candidate_draft)
