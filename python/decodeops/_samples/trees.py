"""Samples for tree speculation and cache transfer."""

import torch

from decodeops import reference
from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    search: Arguments = {
        "parent_list": torch.tensor([[-1, 0, 1]] * 2),
        "selected_index": torch.tensor([[0, 1, 2, 3], [0, 1, 2, 4]]),
        "seq_lens": torch.tensor([7, 30]),
        "top_k": 2,
    }
    names = "tree_mask", "positions", "retrieve_index", "next_token", "next_sibling"
    tree = dict(zip(names, reference.build_tree(**search), strict=True))
    drafts = {"candidates": torch.arange(5).repeat(2, 1), "depth": 2} | {
        name: tree[name] for name in names[3:]
    }
    probs = (4 * torch.randn((2, 5, 32000), generator=generator)).softmax(dim=-1)
    randomness = {"seeds": torch.tensor([1, 2]), "offsets": torch.tensor([0, 9])}
    segments = {"x_indptr": torch.tensor([0, 13, 5000]), "out_indptr": torch.tensor([0, 2, 626])}
    pools = list(torch.randn((4, 20, 8, 128), generator=generator).half())
    slots = {"dst_slots": torch.tensor([3, -1, 19]), "src_slots": torch.tensor([0, 5, 11])}
    return {
        "build_tree": search,
        "build_tree_out": {name: torch.zeros_like(result) for name, result in tree.items()} | search,
        "verify_tree_greedy": drafts | {"target_tokens": torch.tensor([[1, 4, 8, 8, 9], [2, 8, 9, 8, 8]])},
        "verify_tree_sampling": drafts | randomness | {"target_probs": probs},
        "segment_packbits": {"out": torch.zeros(626, dtype=torch.uint8), "x": torch.arange(5000) % 3 == 0}
        | segments,
        "transfer_kv": {"dst": pools[:2], "src": pools[2:]} | slots,
    }
