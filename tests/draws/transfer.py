"""Random calls of transfer_kv."""

from cases import transfer
from support.tensors import E4M3, FLOATS


def pools(draw):
    run, layouts = draw.choice((1, 2, 4)), (None, *transfer.LAYOUTS)
    return transfer.transfer(
        draw.tensors,
        batch=run * draw.rows(6),
        layers=draw.size(5),
        entry=(draw.size(8), draw.size(600, 8), draw.choice((*FLOATS, E4M3))),
        layouts=draw.choices(layouts, k=2),
        page_sizes=draw.choices((1, 3, 4, 12), k=2),
        run=run,
        index=draw.index_dtype(),
        **draw.some(max_blocks=draw.size(300)),
    )


DRAWS = {"transfer_kv": pools}
