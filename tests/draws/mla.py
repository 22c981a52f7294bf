"""Random calls of latent attention."""

from functools import partial

from cases.attention import FP8_QUERIES
from cases.attention_inputs import with_out
from cases.mla import DTYPES, latent
from cases.sparse_mla import listed
from decodeops.reference.mla import LATENT_SIZES


def decode(make, draw):
    longest = draw.choice((20, 60 * draw.wide**2))
    lengths = [draw.size(longest, least=0) for _ in range(draw.size(2 * draw.wide))]
    dtype, cache = draw.choice([*DTYPES, FP8_QUERIES])
    options = draw.some(
        q_lens=[draw.size(4, least=0) for _ in lengths],
        mask=draw.choice(("tree", "any")),
        spare_tokens=draw.size(3),
        scale=draw.float_dtype(),
        sm_scale=draw.uniform(0.01, 0.3),
    )
    return make(
        draw.tensors,
        lengths=lengths,
        table=draw.choice(("block", "flat")),
        heads=draw.size(draw.choice((4, 17)) * draw.wide),
        size=draw.choice(LATENT_SIZES),
        dtype=dtype,
        cache=cache,
        caches=draw.size(2),
        page_size=draw.size(70),
        index=draw.index_dtype(),
        **draw.flags("lse_base2", "batch_invariant"),
        **options,
    )


def sparse(draw):
    batch, k = draw.size(2 * draw.wide), draw.size(70 * draw.wide, least=0)
    return listed(
        draw.tensors,
        batch,
        k,
        heads=draw.size(17 * draw.wide),
        layout=draw.choice(("bf16", "packed")),
        holes=draw.random(),
        page_size=draw.size(70),
        index=draw.index_dtype(),
        **draw.flags("lse_base2", "batch_invariant"),
        **draw.some(counts=[draw.randint(0, k) for _ in range(batch)]),
    )


DRAWS = {
    "sparse_mla_decode": sparse,
    "mla_paged_decode": partial(decode, latent),
    "mla_paged_decode_out": partial(decode, with_out(latent)),
}
