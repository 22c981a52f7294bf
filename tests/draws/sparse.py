"""Random calls of sparse attention and its lists."""

from cases import sparse
from support.tensors import BF16, F16


def lengths(draw, most_requests, most_queries, most_keys):
    def pair():
        q_len = draw.size(most_queries, least=0)
        return q_len, q_len if draw.random() < 0.3 else draw.size(most_keys, least=0)

    return [pair() for _ in range(draw.size(most_requests))]


def indices(draw):
    choices = {"verticals": draw.size(200, least=0), "slashes": draw.size(70, least=0)}
    options = {"heads": draw.size(3), "index": draw.index_dtype(), **draw.flags("causal", "counts")}
    return sparse.pattern(draw.tensors, lengths(draw, 3, 300, 3000 * draw.wide), **choices, **options)


def attention(draw):
    packed, requests = draw.flag(), lengths(draw, 3, 70 * draw.wide, 200 * draw.wide)
    kv_heads = draw.size(2)
    return sparse.attention(
        draw.tensors,
        requests if packed else requests[:1] * len(requests),
        heads=(kv_heads * draw.size(1 + draw.wide // 2), kv_heads),
        head_size=draw.size(128, 8),
        dtype=draw.choice((F16, BF16)),
        packed=packed,
        alibi=draw.choice((None, None, "head", "request")),
        verticals=draw.size(70 * draw.wide, least=0),
        slashes=draw.size(2 * draw.wide, least=0),
        index=draw.index_dtype(),
        **draw.flags("causal", "lse_base2"),
        **draw.some(sm_scale=draw.uniform(-0.3, 0.3), soft_cap=draw.uniform(1, 50)),
    )


def attention_out(draw):
    return sparse.with_destinations(draw, attention, lse=draw.flag())


DRAWS = {
    "vertical_slash_indices": indices,
    "sparse_attention": attention,
    "sparse_attention_out": attention_out,
}
