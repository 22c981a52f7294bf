"""The ops on well-formed trees are exact. These share only the random numbers with the references.

Sampling is judged in float64, on probabilities that are rounded down to multiples of 2^-40 as the op's are.
"""

import torch

from decodeops.reference.trees import node_randomness
from oracles.expected import Expected


def _lineages(group_parents, drafts, top_k):
    """For each node, the nodes from the root to it."""
    lineages = [[0]]
    for node, draft in enumerate(drafts, start=1):
        parent = 0 if draft < top_k else drafts.index(group_parents[draft // top_k]) + 1
        lineages.append([*lineages[parent], node])
    return lineages


def build_tree(parent_list, selected_index, seq_lens, top_k, full_mask_size=None, packed=False):
    batch, nodes = len(seq_lens), selected_index.shape[1] + 1
    size = next(2**power for power in range(7) if 8 * 2**power >= nodes)
    mask, positions = bytearray(), []
    next_token, next_sibling = [-1] * (batch * nodes), [-1] * (batch * nodes)
    for row, length in enumerate(seq_lens.tolist()):
        youngest_child = {}
        for node, lineage in enumerate(
            _lineages(parent_list[row].tolist(), selected_index[row].tolist(), top_k)
        ):
            positions.append(length + len(lineage) - 1)
            if full_mask_size is not None:
                mask += b"\1" * length
            if packed:
                mask += sum(1 << seen for seen in lineage).to_bytes(size, "little")
            else:
                mask += bytes(other in lineage for other in range(nodes))
            if node > 0:
                parent = lineage[-2]
                links = next_sibling if parent in youngest_child else next_token
                links[row * nodes + youngest_child.get(parent, parent)] = youngest_child[parent] = node

    mask = torch.tensor(list(mask.ljust(full_mask_size or 0, b"\1")))
    if full_mask_size is None:
        mask = mask.view(batch * nodes, size if packed else nodes)
    links = {"retrieve_index": range(batch * nodes), "next_token": next_token, "next_sibling": next_sibling}
    return (
        Expected("tree_mask", mask, torch.uint8 if packed else torch.bool),
        Expected("positions", torch.tensor(positions), torch.int64),
        *(Expected(name, torch.tensor(link).view(batch, nodes), torch.int64) for name, link in links.items()),
    )


def _verdicts(candidates, next_token, next_sibling, depth, step):
    """`step(row, node, offers)` gives the next token. The path goes on if it is among the offers."""
    batch, nodes = candidates.shape
    predicts, paths = torch.zeros(batch * nodes), torch.full((batch, depth + 1), -1)
    for row, (tokens, first, later) in enumerate(
        zip(candidates.tolist(), next_token.tolist(), next_sibling.tolist(), strict=True)
    ):
        node = 0
        for level in range(depth + 1):
            offers, child = {}, first[node] if level < depth else -1
            while child != -1:
                offers.setdefault(tokens[child], child)
                child = later[child]
            token = step(row, node, list(offers))
            paths[row, level], predicts[row * nodes + node] = row * nodes + node, token
            if (node := offers.get(token)) is None:
                break
    results = {"predicts": predicts, "accept_index": paths, "accept_count": (paths >= 0).sum(dim=1) - 1}
    return tuple(Expected(name, value, torch.int32) for name, value in results.items())


def verify_tree_greedy(target_tokens, **tree):
    return _verdicts(**tree, step=lambda row, node, offers: int(target_tokens[row, node]))


def verify_tree_sampling(target_probs, seeds, offsets, threshold_single=1.0, threshold_acc=1.0, **tree):
    randomness = node_randomness(seeds, offsets, target_probs.shape[1])

    def step(row, node, offers):
        coin, draw = randomness[row][node]
        probs, offered = (target_probs[row, node].cpu().double() * 2**40).floor() / 2**40, 0
        for token in offers:
            offered += float(probs[token])
            if coin / 2**40 * threshold_acc < offered or probs[token] >= threshold_single:
                return token
        probs[offers] = 0
        return int(torch.searchsorted(probs.cumsum(0), draw / 2**64 * probs.sum(), right=True))

    return _verdicts(**tree, step=step)


def segment_packbits(out, x, x_indptr, out_indptr):
    packed, bools = out.tolist(), x.tolist()
    for begin, end, place in zip(x_indptr.tolist(), x_indptr[1:].tolist(), out_indptr.tolist(), strict=False):
        for byte, first in enumerate(range(begin, end, 8), start=place):
            packed[byte] = sum(bit << i for i, bit in enumerate(bools[first : min(first + 8, end)]))
    return (Expected("out", torch.tensor(packed), torch.uint8),)


ORACLES = {op.__name__: op for op in (build_tree, verify_tree_greedy, verify_tree_sampling, segment_packbits)}
