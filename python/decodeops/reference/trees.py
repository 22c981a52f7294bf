"""Trees of drafts. Node 0 of a tree is its root: the last token that is already certain."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.reference.philox import philox, split_words

_STREAM = 1  # `sample` has 0
_MASS_BITS = 40

# The nodes from the root on, and the token that follows the last of them.
_Verdict = tuple[list[int], int]


def _ints(indices: Tensor) -> list:
    """An index that is negative or does not fit int32 reads as -1."""
    return indices.where((indices >= 0) & (indices <= torch.iinfo(torch.int32).max), -1).tolist()


def _pack(bits: Tensor, size: int) -> Tensor:
    """Each row as `size` bytes, lowest bit first."""
    octets = F.pad(bits, (0, 8 * size - bits.shape[-1])).unflatten(-1, (size, 8))
    return (octets.long() << torch.arange(8, device=bits.device)).sum(dim=-1).to(torch.uint8)


def _parents(group_parents: list[int], drafts: list[int], top_k: int) -> list[int]:
    """Each node's parent, or -1 if it has none among the nodes before it."""
    parents = [-1]
    for index, draft in enumerate(drafts):
        group = draft // top_k
        wanted = group_parents[group] if 0 < group < len(group_parents) else -1
        is_earlier = wanted >= 0 and wanted in drafts[:index]
        parents.append(0 if group == 0 else 1 + drafts.index(wanted) if is_earlier else -1)
    return parents


def _full_mask(masks: Tensor, lengths: list[int], size: int) -> Tensor:
    full, place = masks.new_ones(size), 0
    for mask, length in zip(masks, lengths, strict=True):
        for row in mask:
            cells = full[place + length : place + length + len(row)]
            cells.copy_(row[: len(cells)])
            place += length + len(row)
    return full


def build_tree(
    parent_list: Tensor,
    selected_index: Tensor,
    seq_lens: Tensor,
    top_k: int,
    *,
    full_mask_size: int | None = None,
    packed: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The mask, positions, flat indices, first children and next siblings of the selected drafts."""
    batch, nodes, device = len(selected_index), selected_index.shape[1] + 1, selected_index.device
    rows = zip(_ints(parent_list), _ints(selected_index), strict=True)
    parents = torch.tensor([_parents(*row, top_k) for row in rows], dtype=torch.int64).view(batch, nodes)
    lengths = [max(length, 0) for length in _ints(seq_lens)]

    masks = torch.eye(nodes, dtype=torch.bool).repeat(batch, 1, 1)
    for node in range(1, nodes):
        masks[:, node] |= masks[torch.arange(batch), parents[:, node].clamp(min=0)]
    positions = torch.tensor(lengths, dtype=torch.int64)[:, None] + masks.sum(dim=2) - 1

    def first_of(matches: Tensor) -> Tensor:
        return matches.byte().argmax(dim=2).where(matches.any(dim=2), -1)

    next_token = first_of(parents[:, None] == torch.arange(nodes)[:, None])
    next_sibling = first_of((parents[:, None] == parents[..., None]).triu(1) & (parents[..., None] >= 0))

    mask = masks.flatten(0, 1)
    if packed:
        mask = _pack(mask, 1 << ((nodes - 1) // 8).bit_length())
    elif full_mask_size is not None:
        mask = _full_mask(masks, lengths, full_mask_size)
    indices = torch.arange(batch * nodes, device=device).view(batch, nodes)
    return (
        mask.to(device),
        positions.flatten().to(device),
        indices,
        next_token.to(device),
        next_sibling.to(device),
    )


class _Tree:
    def __init__(self, tokens: list[int], next_token: list[int], next_sibling: list[int]) -> None:
        self.tokens, self.next_token, self.next_sibling = tokens, next_token, next_sibling

    def _follow(self, node: int, link: int) -> Iterator[int]:
        while node < link < len(self.tokens):  # Any other link ends the list
            yield link
            node, link = link, self.next_sibling[link]

    def children(self, node: int) -> Iterator[int]:
        return self._follow(node, self.next_token[node])

    def later_siblings(self, node: int) -> Iterator[int]:
        return self._follow(node, self.next_sibling[node])


def _verify(
    candidates: Tensor,
    next_token: Tensor,
    next_sibling: Tensor,
    depth: int,
    judges: Sequence[Callable[[_Tree], _Verdict]],
) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = candidates.shape
    predicts, accept_index, accept_count = [0] * (batch * nodes), [], []
    trees = map(_Tree, _ints(candidates), _ints(next_token), _ints(next_sibling))
    for row, (tree, judge) in enumerate(zip(trees, judges, strict=True)):
        path, last_token = judge(tree)
        for node, token in zip(path, [*(tree.tokens[child] for child in path[1:]), last_token], strict=True):
            predicts[row * nodes + node] = token
        accept_index += [row * nodes + node for node in path] + [-1] * (depth + 1 - len(path))
        accept_count.append(len(path) - 1)
    as_tensor = partial(torch.tensor, dtype=torch.int32, device=candidates.device)
    return as_tensor(predicts), as_tensor(accept_index).view(batch, depth + 1), as_tensor(accept_count)


def verify_tree_greedy(
    candidates: Tensor, next_token: Tensor, next_sibling: Tensor, target_tokens: Tensor, depth: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From the root, goes to the first child that holds the target's token for as long as there is one."""

    def judge(targets: list[int], tree: _Tree) -> _Verdict:
        path = [0]
        while len(path) <= depth and (target := targets[path[-1]]) >= 0:
            matches = [child for child in tree.children(path[-1]) if tree.tokens[child] == target]
            if not matches:
                break
            path.append(matches[0])
        return path, max(targets[path[-1]], 0)

    judges = [partial(judge, targets) for targets in _ints(target_tokens)]
    return _verify(candidates, next_token, next_sibling, depth, judges)


def node_randomness(seeds: Tensor, offsets: Tensor, nodes: int) -> list[list[tuple[int, int]]]:
    """Each node has a coin for its children, below 2^40, and a draw for the token after it, below 2^64."""
    index = torch.arange(nodes, device=seeds.device)
    counter = index, torch.full_like(index, _STREAM), *split_words(offsets[:, None])
    words = torch.stack(philox(split_words(seeds[:, None]), counter), dim=-1).tolist()
    return [[((y << 32 | x) >> (64 - _MASS_BITS), w << 32 | z) for x, y, z, w in row] for row in words]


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
) -> tuple[Tensor, Tensor, Tensor]:
    """Accepts each child with its probability; where none is, draws from the other tokens."""
    threshold_single, threshold_acc = torch.tensor(
        [threshold_single, threshold_acc], dtype=torch.float32
    ).tolist()

    def judge(rows: Tensor, randomness: list[tuple[int, int]], tree: _Tree) -> _Verdict:
        tokens, path = tree.tokens, [0]
        repeats = {j for i, token in enumerate(tokens) for j in tree.later_siblings(i) if tokens[j] == token}
        while True:
            coin, draw = randomness[path[-1]]
            probs = rows[path[-1]].nan_to_num(nan=0).clamp(0, 1)
            masses = (probs * 2.0**_MASS_BITS).long()
            rejected, rejected_mass = [], 0
            for child in tree.children(path[-1]) if len(path) <= depth else ():
                if child in repeats or not 0 <= (token := tokens[child]) < len(probs):
                    continue
                rejected_mass += (mass := int(masses[token]))
                if rejected_mass > coin * threshold_acc or float(probs[token]) >= threshold_single:
                    path.append(child)
                    break
                rejected += [token] if mass > 0 else []
            else:
                masses[rejected] = 0
                ends = masses.cumsum(dim=0)
                if (total := int(ends[-1])) == 0:
                    return path, rejected[0] if rejected else 0
                return path, int((ends <= draw * total >> 64).sum())

    randomness = node_randomness(seeds, offsets, candidates.shape[1])
    judges = [partial(judge, *row) for row in zip(target_probs, randomness, strict=True)]
    return _verify(candidates, next_token, next_sibling, depth, judges)


def segment_packbits(out: Tensor, x: Tensor, x_indptr: Tensor, out_indptr: Tensor) -> None:
    """Packs each segment of x into its range of out. One with a bad range is skipped."""
    for (x_begin, x_end), (out_begin, out_end) in zip(
        pairwise(x_indptr.tolist()), pairwise(out_indptr.tolist()), strict=True
    ):
        size = (x_end - x_begin + 7) // 8
        if 0 <= x_begin <= x_end <= len(x) and 0 <= out_begin <= out_end - size and out_end <= len(out):
            out[out_begin : out_begin + size] = _pack(x[x_begin:x_end], size)
