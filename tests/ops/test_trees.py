"""Trees of drafts: worked examples, their masks in attention, and trees that are not well formed."""

import math

import pytest
import torch

import decodeops
from cases import attention_inputs, trees
from decodeops import reference
from oracles import expectations
from support import backends
from support.tensors import F32, Random, assert_same_bits


def chain(tokens):
    nodes = len(tokens)
    return {
        "candidates": torch.tensor([tokens]),
        "next_token": torch.tensor([[*range(1, nodes), -1]]),
        "next_sibling": torch.full((1, nodes), -1),
        "depth": nodes - 1,
    }


def as_lists(results):
    return [result.tolist() for result in results]


def test_a_small_tree(backend):
    """Drafts 0 and 1 hang from the root, 2 and 3 from draft 0, and 4 and 5 from draft 1."""
    search = torch.tensor([[-1, 0, 1]]), torch.tensor([[0, 1, 2, 5]]), torch.tensor([2]), 2
    mask, positions, *links = as_lists(backend.build_tree(*search))
    assert mask == [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 1, 0, 1]]
    assert positions == [2, 3, 3, 4, 4]
    assert links == [[[0, 1, 2, 3, 4]], [[1, 3, 4, -1, -1]], [[-1, 2, -1, -1, -1]]]
    assert backend.build_tree(*search, packed=True)[0].tolist() == [[1], [3], [5], [11], [21]]
    full = backend.build_tree(*search, full_mask_size=35)[0]
    assert full.view(5, 7).tolist() == [[1, 1, *row] for row in mask]


def test_a_chain_is_a_tree_with_a_causal_mask(backend):
    mask, positions, _, next_token, next_sibling = backend.build_tree(
        **(args := trees.search(Random(), 1, 33))
    )
    assert torch.equal(mask, torch.ones(33, 33).tril().bool())
    assert torch.equal(positions, args["seq_lens"] + torch.arange(33))
    expected = chain([0] * 33)
    assert_same_bits((next_token, next_sibling), (expected["next_token"], expected["next_sibling"]))


@pytest.mark.parametrize("table", ["dense", "block"])
@pytest.mark.parametrize("nodes", [8, 32])
def test_the_mask_feeds_attention(backend, table, nodes):
    """Each node gets the attention that decoding its own path would give it, ALiBi's positions included."""
    search = trees.search(Random(), 2, nodes)
    mask, positions, _, next_token, next_sibling = backend.build_tree(**search)
    lengths = (search["seq_lens"] + nodes).tolist()
    args = attention_inputs.decode(Random(), lengths, table=table, dtype=F32, q_lens=[nodes] * 2, alibi=True)
    out, _ = getattr(backend, attention_inputs.decode_op(table))(**args | {"tree_mask": mask})

    for row, prefix in enumerate(search["seq_lens"].tolist()):
        if table == "dense":
            k, v = args["k"][row], args["v"][row]
        else:
            k, v = (args[name][args["kv_indices"][row]].flatten(0, 1) for name in ("k_cache", "v_cache"))
        paths = {0: [*range(prefix + 1)]}
        for node in range(nodes):
            child = int(next_token[row, node])
            while child != -1:
                paths[child] = [*paths[node], prefix + child]
                child = int(next_sibling[row, child])
            token, path = row * nodes + node, paths[node]
            assert positions[token] == len(path) - 1
            keys = k[None, path], v[None, path]
            alone, _ = reference.flash_decode(args["q"][[token]], *keys, alibi_slopes=args["alibi_slopes"])
            torch.testing.assert_close(out[[token]], alone, rtol=1e-4, atol=1e-4)


def test_a_draft_without_its_parent_is_cut_off(backend):
    """Draft 4 hangs from draft 1, which was not kept. Drafts -1 and 99 are in no group."""
    search = torch.tensor([[-1, 0, 1]]), torch.tensor([[0, 4, -1, 99]]), torch.tensor([-5]), 2
    mask, positions, _, next_token, next_sibling = as_lists(backend.build_tree(*search, packed=True))
    assert mask == [[1], [3], [5], [9], [17]]
    assert positions == [0, 1, 1, 1, 1]
    assert (next_token, next_sibling) == ([[1, -1, -1, -1, -1]], [[-1] * 5])


def test_a_full_mask_that_is_too_short_is_not_overrun(backend):
    args = trees.build_out(Random(), layout="full")
    whole = decodeops.build_tree(**{name: args[name] for name in args.keys() - trees.RESULTS})[0]
    size = len(whole) - 75
    buffer = torch.zeros_like(whole)
    backend.build_tree_out(**args | {"tree_mask": buffer[:size], "full_mask_size": size})
    assert torch.equal(buffer[:size], whole[:size])
    assert not buffer[size:].any()


@backends.on_public_ops
def test_one_graph_serves_every_size_of_full_mask(backend):
    torch.compiler.reset()
    compiled = torch.compile(decodeops.build_tree, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (3, 5):
            args = trees.build(Random(), "full", batch=batch)
            assert_same_bits(backend.call(compiled, **args), backend.build_tree(**args))


def garbage(random, shape, high):
    """Mostly plausible indices, among ones that are negative or whose low word alone is plausible."""
    values = random.integers(shape, -2, high + 2)
    return (
        values + (random.integers(shape, -1, 30).clamp(max=0) << 32) + ((random.uniform(shape) < 0.03) << 32)
    )


@backends.on_kernels
@pytest.mark.parametrize("options", [{}, {"packed": True}, {"full_mask_size": 9000}], ids=str)
def test_any_indices_build_what_the_reference_builds(backend, options):
    random = Random()
    args = garbage(random, (40, 7), 14), garbage(random, (40, 11), 14), garbage(random, (40,), 9), 2
    assert_same_bits(backend.build_tree(*args, **options), decodeops.build_tree(*args, **options))


@backends.on_kernels
def test_any_links_are_verified_as_the_reference_does(backend):
    random, shape = Random(), (100, 9)
    tree = garbage(random, shape, 2), garbage(random, shape, 9), garbage(random, shape, 9)
    greedy = *tree, garbage(random, shape, 2), 4
    assert_same_bits(backend.verify_tree_greedy(*greedy), decodeops.verify_tree_greedy(*greedy))
    probs = random.uniform((*shape, 3), -0.2, 0.8)
    sampling = *tree, probs, *random.integers((2, 100), -(2**63), 2**63 - 1), 4
    assert_same_bits(backend.verify_tree_sampling(*sampling), decodeops.verify_tree_sampling(*sampling))


def test_padding_is_never_accepted(backend):
    tree, targets = chain([7, 1, 0, 1, -1, -1]), torch.tensor([[1, 0, 1, 2, -1, -1]])
    expected = [[1, 0, 1, 2, 0, 0], [[0, 1, 2, 3, -1, -1]], [3]]
    assert as_lists(backend.verify_tree_greedy(**tree, target_tokens=targets)) == expected
    certain = {
        "target_probs": torch.eye(3)[targets],
        "seeds": torch.tensor([0]),
        "offsets": torch.tensor([0]),
    }
    assert as_lists(backend.verify_tree_sampling(**tree, **certain)) == expected
    assert as_lists(backend.verify_tree_greedy(**chain([7, -1]), target_tokens=torch.tensor([[-1, 3]]))) == [
        [0, 0],
        [[0, -1]],
        [0],
    ]


@pytest.mark.parametrize("vocabulary", [3, 25000])
def test_degenerate_rows_give_valid_ids(backend, vocabulary):
    probs = torch.zeros(6, 2, vocabulary)
    probs[1], probs[2] = math.nan, -math.inf
    probs[3, :, -1] = 1
    probs[4, :, -1] = math.inf
    probs[5, :, 1] = 2**-30  # The draft is rejected, and is all that the row allows
    tree = {name: value.expand(6, -1) if name != "depth" else value for name, value in chain([0, 1]).items()}
    predicts, _, count = backend.verify_tree_sampling(
        **tree, target_probs=probs, seeds=torch.arange(6), offsets=torch.arange(6)
    )
    assert predicts[::2].tolist() == [0, 0, 0, vocabulary - 1, vocabulary - 1, 1]
    assert not count.any()


@pytest.mark.parametrize(
    ("x_indptr", "out_indptr", "packed"),
    [
        ([0, 9, 20], [0, 2, 4], [255, 1, 255, 7]),
        ([-1, 9, 20], [0, 2, 4], [0, 0, 255, 7]),
        ([0, 9, 21], [0, 2, 4], [255, 1, 0, 0]),
        ([0, 9, 8], [0, 2, 4], [255, 1, 0, 0]),
        ([0, 9, 2**32 + 20], [0, 2, 4], [255, 1, 0, 0]),
        ([0, 9, 20], [-1, 2, 4], [0, 0, 255, 7]),
        ([0, 9, 20], [0, 2, 5], [255, 1, 0, 0]),
        ([0, 9, 20], [0, 1, 4], [0, 255, 7, 0]),
    ],
    ids=["good", "before-x", "past-x", "decreasing", "high-word", "before-out", "past-out", "no-room"],
)
def test_a_segment_with_a_bad_range_is_skipped(backend, x_indptr, out_indptr, packed):
    out = torch.zeros(4, dtype=torch.uint8)
    backend.segment_packbits(
        out, torch.ones(20, dtype=torch.bool), torch.tensor(x_indptr), torch.tensor(out_indptr)
    )
    assert out.tolist() == packed


@pytest.mark.parametrize(
    ("op", "make", "faults"),
    [
        ("build_tree", trees.build, lambda args: {"top_k": args["top_k"] + 1}),
        (
            "verify_tree_greedy",
            trees.greedy,
            lambda args: {"next_sibling": args["next_sibling"].clamp(max=-1)},
        ),
        ("verify_tree_sampling", trees.sampling, lambda args: {"threshold_acc": 0.8}),
        ("verify_tree_sampling", trees.sampling, lambda args: {"offsets": args["offsets"] + 2**32}),
    ],
    ids=["wrong-groups", "only-first-children", "too-lenient", "high-word-of-offset"],
)
def test_faults_are_caught(op, make, faults):
    args = make(Random(), batch=24)
    with pytest.raises(AssertionError, match="elements are wrong"):
        expectations(op, args)[0].check(getattr(decodeops, op)(**args | faults(args))[0])
