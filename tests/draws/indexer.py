"""Random calls of the ops that prepare sparse latent attention."""

from cases import indexer


def append(draw):
    return indexer.append(
        draw.tensors,
        batch=draw.rows(),
        layout=draw.choice(indexer.LAYOUTS),
        dtype=draw.float_dtype(),
        page_size=draw.size(64, 16),
        index=draw.index_dtype(),
        **draw.flags("power_of_two"),
    )


def requests(draw, longest):
    lengths = [draw.size(longest, least=0) for _ in range(draw.size(2 * draw.wide))]
    return {"lengths": lengths, "drafts": draw.size(2), "index": draw.index_dtype()}


def scores(draw):
    sizes = {"heads": draw.size(64), "page_size": draw.size(128, 16)}
    return indexer.scores(draw.tensors, **requests(draw, 200 * draw.wide), **sizes)


def choice(draw):
    options = draw.some(levels=draw.size(30), page_size=draw.size(128, 16), dtype=draw.float_dtype())
    return indexer.choice(
        draw.tensors, **requests(draw, 1500 * draw.wide + 500 * draw.wide**2), k=draw.size(2500), **options
    )


DRAWS = {"append_latent": append, "indexer_logits": scores, "topk_indices": choice}
