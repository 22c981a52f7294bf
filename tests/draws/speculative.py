"""Random calls of prompt lookup and of the ops on trees."""

from functools import partial

from cases import speculative, trees


def lookup(draw):
    shape = {
        "batch": draw.rows(),
        "columns": draw.size(1000 * draw.wide, least=0),
        "vocabulary": draw.size(9),
    }
    options = draw.some(ngram=draw.size(7), max_draft=draw.size(40, least=0))
    return speculative.histories(draw.tensors, index=draw.index_dtype(), **shape, **options)


def forest(draw):
    nodes = draw.choice([nodes for nodes in trees.SHAPES if nodes <= 64 * draw.wide])
    return {"batch": draw.rows(6 if nodes <= 64 else 1), "nodes": nodes, "index": draw.index_dtype()}


def build(make, draw):
    layout = draw.choice(("tree", "packed", "full"))
    return make(
        draw.tensors, layout=layout, spare=draw.size(40, least=0), longest=draw.size(500), **forest(draw)
    )


def verify(make, draw, **options):
    return make(
        draw.tensors,
        vocabulary=draw.size(200 * draw.wide),
        **forest(draw),
        **draw.some(depth=draw.size(9), **options),
    )


def segments(draw):
    lengths = [draw.size(1000 * draw.wide, least=0) for _ in range(draw.size(9))]
    return trees.segments(
        draw.tensors, lengths=lengths, spare=draw.size(3, least=0), index=draw.index_dtype()
    )


DRAWS = {
    "find_candidate_draft": lookup,
    "build_tree": partial(build, trees.build),
    "build_tree_out": partial(build, trees.build_out),
    "verify_tree_greedy": partial(verify, trees.greedy),
    "verify_tree_sampling": lambda draw: verify(
        trees.sampling, draw, threshold_single=draw.uniform(0.3, 1), threshold_acc=draw.uniform(0.3, 1)
    ),
    "segment_packbits": segments,
}
