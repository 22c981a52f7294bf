"""Cases of sparse latent attention."""

from functools import partial

import torch

from cases import indexer
from cases.case import Case
from decodeops import reference
from support.tensors import BF16


def listed(
    random,
    batch=2,
    k=70,
    heads=4,
    layout="packed",
    holes=0.2,
    counts=None,
    page_size=16,
    index=torch.int32,
    **options,
):
    """A share of the entries are `holes`. Slots that no token lists hold NaN."""
    pages = min(batch * k, 20000) // page_size + 2
    slots = random.integers((batch, k), 0, pages * page_size)
    cache, used = indexer.empty_cache(layout, pages, page_size, random.device), slots.unique()
    reference.append_latent(cache, *indexer.new_rows(random, layout, len(used)), used)
    slots[random.uniform(slots.shape) < holes] = -1
    q, q_rope = random.normal((batch, heads, 576), BF16).split([512, 64], dim=2)
    args = {"q": q, "q_rope": q_rope, "cache": cache, "slots": slots.to(index), "sm_scale": 0.03}
    if counts is not None:
        args["counts"] = torch.tensor(counts, dtype=index, device=random.device)
    return args | options


def typical(random, batch):
    return listed(random, batch, k=20, heads=2, counts=random.integers((batch,), 5, 21).tolist())


def looking_large(random, batch, **parameters):
    """Wide lists that are nearly empty, so that blocks take as many rows as they can."""
    args = listed(random, batch, counts=[70] + [0] * (batch - 1), **parameters)
    return args | {"slots": torch.nn.functional.pad(args["slots"], (0, 8192), value=-1)}


def cases():
    case = partial(Case, "sparse_mla_decode")
    yield case("typical", typical, batch=2)
    yield case("empty", typical, batch=0)
    yield case("no-slots", listed, k=0)
    yield case("only-holes", listed, holes=1)
    yield case("counts", listed, batch=4, k=130, counts=[0, 64, 65, 130], index=torch.int64, page_size=3)
    for layout in indexer.ROWS:
        for heads, batch in [(16, 1), (32, 4), (72, 6)]:
            yield case(
                f"{layout}-heads{heads}",
                looking_large,
                layout=layout,
                batch=batch,
                heads=heads,
                sanitize=True,
            )
        yield case(
            f"{layout}-round-the-ring",
            listed,
            layout=layout,
            batch=1,
            k=330,
            batch_invariant=True,
            lse_base2=True,
            sanitize=True,
        )
        yield case(f"{layout}-batch14", listed, layout=layout, batch=14, k=65, holes=0.9)
        for batch, heads in [(1, 128), (7, 32), (64, 16), (150, 128)]:
            yield case(
                f"{layout}-b{batch}-h{heads}",
                listed,
                layout=layout,
                batch=batch,
                heads=heads,
                k=2048,
                large=True,
            )


CASES = list(cases())
