"""Random calls of the sampling family."""

from cases import sampling


def rows(draw):
    return {"batch": draw.rows(12), "columns": draw.size(2500 * draw.wide), "dtype": draw.float_dtype()}


def argmax(draw):
    if draw.flag():
        return sampling.logits(draw.tensors, **rows(draw))
    return sampling.awkward_logits(draw.tensors, draw.size(8000 * draw.wide), draw.float_dtype())


def filtered(make, draw, **options):
    """Each filter is left out, or has its rows in a new order."""
    args = make(draw.tensors, shape=draw.choice(list(sampling.SHAPES)), **rows(draw), **options)
    filters = {name: args.pop(name) for name in ("top_k", "top_p", "min_p")}
    return args | draw.some(**{name: x[draw.tensors.permutation(len(x))] for name, x in filters.items()})


DRAWS = {
    "argmax": argmax,
    "sample": lambda draw: filtered(sampling.draws, draw, from_probs=draw.flag()),
    "renorm_probs": lambda draw: filtered(sampling.probs, draw),
    "apply_token_bitmask": lambda draw: sampling.masks(
        draw.tensors, **rows(draw), **draw.some(words=draw.size(99), indices=draw.size(12, least=0))
    ),
}
