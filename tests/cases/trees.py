"""Cases of the ops on trees of drafts. A node is a thread, so sizes go round multiples of 32."""

import torch
import torch.nn.functional as F

from cases.case import Case
from decodeops import reference
from support.tensors import poisoned

RESULTS = ("tree_mask", "positions", "retrieve_index", "next_token", "next_sibling")
# Nodes: the beam's width and its steps.
SHAPES = {
    1: (1, 1),
    2: (3, 1),
    4: (1, 3),
    8: (4, 3),
    17: (4, 4),
    32: (4, 5),
    33: (1, 32),
    64: (8, 5),
    130: (8, 6),
    512: (10, 7),
}


def search(random, batch=4, nodes=8, index=torch.int64, longest=50):
    """The best drafts of a beam search. A draft scores below its parent, so their parents are among them."""
    top_k, steps = SHAPES[nodes]
    beam = random.uniform((batch, top_k), 0.1, 0.9).double()
    scores, parents = [beam], [torch.arange(-1, top_k, device=random.device).expand(batch, -1)]
    for step in range(steps - 1):
        scores.append((beam[..., None] * random.uniform((batch, top_k, top_k), 0.1, 0.9)).flatten(1))
        beam, kept = scores[-1].topk(top_k)
        parents.append(top_k + step * top_k**2 + kept)
    parent_list = torch.cat(parents[:-1], dim=1) if steps > 1 else parents[0][:, :0]
    selected_index = torch.cat(scores, dim=1).topk(nodes - 1).indices.sort().values
    return {
        "parent_list": parent_list.to(index).contiguous(),
        "selected_index": selected_index.to(index),
        "seq_lens": random.integers((batch,), 0, longest + 1, index),
        "top_k": top_k,
    }


def build(random, layout="tree", spare=0, **shape):
    args = search(random, **shape)
    if layout == "full":
        nodes = args["selected_index"].shape[1] + 1
        return args | {"full_mask_size": nodes * int((args["seq_lens"] + nodes).sum()) + spare}
    return args | {"packed": layout == "packed"}


def build_out(random, **parameters):
    args = build(random, **parameters)
    results = zip(RESULTS, reference.build_tree(**args), strict=True)
    return {name: ~result for name, result in results} | args


def drafts(random, batch, nodes, vocabulary, index, depth):
    """Trees with random tokens, and for each node a token that is usually one of its children's."""
    *_, next_token, next_sibling = reference.build_tree(**search(random, batch, nodes))
    candidates = random.integers((batch, nodes), 0, vocabulary)
    child = next_token
    for _ in range(5):
        sibling = next_sibling.gather(1, child.clamp(min=0))
        child = sibling.where((sibling >= 0) & (random.uniform((batch, nodes)) < 0.4), child)
    is_drafted = (child >= 0) & (random.uniform((batch, nodes)) < 0.85)
    likely = candidates.gather(1, child.clamp(min=0)).where(
        is_drafted, random.integers((batch, nodes), 0, vocabulary)
    )
    tree = {"candidates": candidates, "next_token": next_token, "next_sibling": next_sibling}
    args = {name: tensor.to(index) for name, tensor in tree.items()}
    return args | {"depth": SHAPES[nodes][1] if depth is None else depth}, likely


def greedy(random, batch=4, nodes=8, vocabulary=20, index=torch.int64, depth=None):
    args, likely = drafts(random, batch, nodes, vocabulary, index, depth)
    return args | {"target_tokens": likely.to(index)}


def sampling(random, batch=4, nodes=8, vocabulary=20, index=torch.int64, depth=None, **thresholds):
    args, likely = drafts(random, batch, nodes, vocabulary, index, depth)
    probs = 0.3 * (2 * random.uniform((batch, nodes, vocabulary), -1, 1)).softmax(dim=-1)
    probs.scatter_add_(2, likely[..., None], torch.full_like(probs[..., :1], 0.7))
    seeds, offsets = random.integers((2, batch), -(2**31), 2**31, index).unbind()
    return args | {"target_probs": probs, "seeds": seeds.clone(), "offsets": offsets.clone(), **thresholds}


def segments(random, batch=4, lengths=None, spare=0, index=torch.int32):
    """By default, x and out have one size whatever the seed."""
    if lengths is None:
        counts, bits = random.integers((batch,), 0, 100), 100 * batch
    else:
        counts, bits = torch.tensor(lengths, device=random.device), sum(lengths)
    return {
        "out": poisoned(bits // 8 + len(counts) * (1 + spare), torch.uint8, random.device),
        "x": random.uniform((bits,)) < 0.5,
        "x_indptr": F.pad(counts.cumsum(0), (1, 0)).to(index),
        "out_indptr": F.pad(((counts + 7) // 8 + spare).cumsum(0), (1, 0)).to(index),
    }


def build_cases():
    for nodes in SHAPES:
        for layout in ("tree", "packed", "full"):
            shape = {"nodes": nodes, "layout": layout, "batch": 3 if nodes < 100 else 1}
            yield Case("build_tree", f"{layout}-n{nodes}", build, sanitize=nodes == 33, **shape)
    yield Case("build_tree", "int32", build, index=torch.int32, layout="full")
    yield Case("build_tree", "200-requests", build, batch=200, nodes=4, layout="full", spare=77)
    yield Case("build_tree", "long-prefixes", build, longest=30000, layout="full")
    yield Case("build_tree", "only-spare-mask", build, batch=0, layout="full", spare=21)
    for op, make in (("build_tree", build), ("build_tree_out", build_out)):
        yield Case(op, "typical", make, batch=4)
        yield Case(op, "full", make, layout="full", spare=5)
        yield Case(op, "packed", make, nodes=17, layout="packed")
        yield Case(op, "empty", make, batch=0)


def verify_cases():
    for op, make in (("verify_tree_greedy", greedy), ("verify_tree_sampling", sampling)):
        for nodes in SHAPES:
            yield Case(
                op, f"n{nodes}", make, nodes=nodes, batch=12 if nodes < 100 else 2, sanitize=nodes == 64
            )
        for depth in (0, 1, 70):
            yield Case(op, f"depth{depth}", make, depth=depth, batch=12)
        yield Case(op, "repeated-tokens", make, nodes=32, batch=24, vocabulary=3)
        yield Case(op, "int32", make, index=torch.int32)
        yield Case(op, "typical", make, batch=4)
        yield Case(op, "empty", make, batch=0)

    def case(name, **parameters):
        return Case("verify_tree_sampling", name, sampling, **parameters)

    for vocabulary in (1, 641, 10240, 30001):  # A block takes 10240 tokens in one round of loads
        yield case(f"v{vocabulary}", vocabulary=vocabulary, nodes=4, sanitize=vocabulary == 30001)
    yield case("v151936", vocabulary=151936, nodes=2, batch=2)
    yield case("threshold-single", batch=24, threshold_single=0.02)
    yield case("threshold-acc", batch=24, threshold_acc=0.3)
    yield case("thresholds-0", batch=8, threshold_single=0.0, threshold_acc=0.0)
    for batch in (1, 64, 300):
        yield case(f"{batch}x151936", batch=batch, vocabulary=151936, nodes=4, large=True)


def packbits_cases():
    def case(name, **parameters):
        return Case("segment_packbits", name, segments, **parameters)

    yield case("every-remainder", lengths=range(18), sanitize=True)
    yield case("long", lengths=(3, 2048, 2049, 0, 40001), index=torch.int64)
    yield case("skewed", lengths=(30003, *[5] * 40))
    yield case("spare-bytes", spare=2)
    yield case("typical", batch=4)
    yield case("empty", batch=0)


CASES = [*build_cases(), *verify_cases(), *packbits_cases()]
