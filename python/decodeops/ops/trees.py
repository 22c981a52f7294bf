"""Trees of drafts, in SGLang's layouts. Each of B requests has N nodes, of which node 0 is the root."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing

Tree = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Verdict = tuple[Tensor, Tensor, Tensor]


def build_tree(
    parent_list: Tensor,
    selected_index: Tensor,
    seq_lens: Tensor,
    top_k: int,
    *,
    full_mask_size: int | None = None,
    packed: bool = False,
) -> Tree:
    """Turns the drafts that a beam search kept into a tree.

    The search numbers its drafts in groups of `top_k` siblings, and group 0 hangs from the root.

    Args:
        parent_list: [B, groups]: the draft from which each later group hangs.
        selected_index: [B, N - 1]: the draft in each of nodes 1 to N - 1, parents before their children.
        seq_lens: [B]: the tokens before the root.
        top_k: The size of a group. 1 gives a chain.
        full_mask_size: Asks for a flat mask of this size, whose rows start with the prefix.
        packed: Asks for a mask of uint8, with a bit for each node.

    Returns:
        `tree_mask`, bool [B * N, N], which is true for a node and its ancestors, as the attention ops take
        it; `positions` [B * N]; and three of [B, N]: `retrieve_index`, which is b * N + node, `next_token`,
        the first child or -1, and `next_sibling`. The last four are int64.
    """
    return torch.ops.decodeops.build_tree.default(
        parent_list, selected_index, seq_lens, top_k, full_mask_size=full_mask_size, packed=packed
    )


def build_tree_out(
    tree_mask: Tensor,
    positions: Tensor,
    retrieve_index: Tensor,
    next_token: Tensor,
    next_sibling: Tensor,
    parent_list: Tensor,
    selected_index: Tensor,
    seq_lens: Tensor,
    top_k: int,
    *,
    full_mask_size: int | None = None,
    packed: bool = False,
) -> None:
    """`build_tree`, into the caller's tensors. Every element is written, so they need no filling first."""
    results = tree_mask, positions, retrieve_index, next_token, next_sibling
    torch.ops.decodeops.build_tree_out.default(
        *results, parent_list, selected_index, seq_lens, top_k, full_mask_size=full_mask_size, packed=packed
    )


def _build_tree_fake(
    parent_list: Tensor,
    selected_index: Tensor,
    seq_lens: Tensor,
    top_k: int,
    *,
    full_mask_size: int | None = None,
    packed: bool = False,
) -> Tree:
    batch, nodes = selected_index.shape[0], selected_index.shape[1] + 1
    columns = 1 if packed else nodes
    while packed and 8 * columns < nodes:
        columns *= 2
    mask_shape = (batch * nodes, columns) if full_mask_size is None else (full_mask_size,)
    mask = seq_lens.new_empty(mask_shape, dtype=torch.uint8 if packed else torch.bool)
    index, child, sibling = (seq_lens.new_empty((batch, nodes), dtype=torch.int64) for _ in range(3))
    return mask, index.new_empty(batch * nodes), index, child, sibling


def verify_tree_greedy(
    candidates: Tensor, next_token: Tensor, next_sibling: Tensor, target_tokens: Tensor, depth: int
) -> Verdict:
    """Finds the path of drafts that greedy decoding would have produced.

    Args:
        candidates: [B, N]: each node's token. A negative one is never accepted.
        next_token: [B, N], from `build_tree`.
        next_sibling: Likewise.
        target_tokens: [B, N]: the target's choice after each node.
        depth: The most drafts to accept.

    Returns:
        `predicts` [B * N], the token that follows each node on the path, and 0 elsewhere; `accept_index`
        [B, depth + 1], the path from the root as indices into it, padded with -1; and `accept_count` [B],
        the drafts accepted. All are int32.
    """
    return torch.ops.decodeops.verify_tree_greedy.default(
        candidates, next_token, next_sibling, target_tokens, depth
    )


def _verify_tree_greedy_fake(
    candidates: Tensor, next_token: Tensor, next_sibling: Tensor, target_tokens: Tensor, depth: int
) -> Verdict:
    batch, nodes = candidates.shape
    predicts = candidates.new_empty(batch * nodes, dtype=torch.int32)
    return predicts, predicts.new_empty((batch, depth + 1)), predicts.new_empty(batch)


def verify_tree_sampling(
    candidates: Tensor,
    next_token: Tensor,
    next_sibling: Tensor,
    target_probs: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    depth: int,
    *,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
) -> Verdict:
    """Like `verify_tree_greedy`, but the tokens are distributed as if sampled from the target one by one.

    Args:
        candidates: [B, N]: each node's token. One outside the vocabulary is never accepted.
        next_token: [B, N], from `build_tree`.
        next_sibling: Likewise.
        target_probs: fp32 [B, N, V]: the target's distribution after each node. Each must add up to 1.
        seeds: [B], of int32, int64 or uint64.
        offsets: [B]. Give a request a new one for each call.
        depth: The most drafts to accept.
        threshold_single: A draft at least this probable is accepted outright.
        threshold_acc: Drafts' probabilities are divided by this. Below 1, either threshold accepts more
            drafts, and changes the distribution.
    """
    tensors = candidates, next_token, next_sibling, target_probs, seeds, offsets
    return torch.ops.decodeops.verify_tree_sampling.default(
        *tensors, depth, threshold_single=threshold_single, threshold_acc=threshold_acc
    )


def _verify_tree_sampling_fake(
    candidates: Tensor,
    next_token: Tensor,
    next_sibling: Tensor,
    target_probs: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    depth: int,
    **thresholds: float,
) -> Verdict:
    return _verify_tree_greedy_fake(candidates, next_token, next_sibling, candidates, depth)


def segment_packbits(out: Tensor, x: Tensor, x_indptr: Tensor, out_indptr: Tensor) -> None:
    """Packs segments of bools into bytes, lowest bit first, and pads each one's last byte with zeros.

    Args:
        out: uint8 [bytes], written in place. Bytes that no segment needs are left alone.
        x: bool [bits].
        x_indptr: [segments + 1]. Segment s is `x[x_indptr[s]:x_indptr[s + 1]]`.
        out_indptr: [segments + 1]: likewise. A segment is skipped if a range is bad, or out's too short.
    """
    torch.ops.decodeops.segment_packbits.default(out, x, x_indptr, out_indptr)


register("build_tree", _build_tree_fake, reference.build_tree)
register("build_tree_out", returns_nothing, reference.build_tree)
register("verify_tree_greedy", _verify_tree_greedy_fake, reference.verify_tree_greedy)
register("verify_tree_sampling", _verify_tree_sampling_fake, reference.verify_tree_sampling)
register("segment_packbits", returns_nothing, reference.segment_packbits)
