"""Cases of the ops that prepare sparse latent attention."""

from functools import partial

import torch

from cases.case import Case
from decodeops import reference
from support.tensors import BF16, E4M3, F16, F32, poisoned

ROWS = {"bf16": (576, BF16), "packed": (656, torch.uint8)}
LAYOUTS = [*ROWS, "indexer"]


def empty_cache(layout, pages, page_size, device="cpu"):
    if layout == "indexer":
        return poisoned((pages, page_size * 132), torch.uint8, device)
    width, dtype = ROWS[layout]
    return poisoned((pages, page_size, width), dtype, device)


def new_rows(random, layout, tokens, dtype=F32):
    """x and rope. Groups of 128 differ in size, so that a misplaced scale shows."""
    groups = 1 if layout == "indexer" else 4
    x = random.normal((tokens, groups, 128)) * random.uniform((tokens, groups, 1), 0.2, 2)
    return x.flatten(1).to(dtype), None if layout == "indexer" else random.normal((tokens, 64), dtype)


def append(random, batch=5, layout="packed", dtype=BF16, page_size=16, index=torch.int64, **options):
    """The second token is padding."""
    pages = batch // page_size + 2
    slots = random.permutation(pages * page_size)[:batch].to(index)
    slots[1:2] = -1
    x, rope = new_rows(random, layout, batch, dtype)
    cache = empty_cache(layout, pages, page_size, random.device)
    return {"cache": cache, "x": x, "rope": rope, "slots": slots} | options


def token_table(random, lengths, page_size, drafts, index, columns):
    """A request's drafts have one key fewer each, from the last back. Unused entries are -1."""
    width = -(-columns // page_size)
    table = random.permutation(len(lengths) * width).view(len(lengths), width)
    lengths = torch.tensor(lengths, device=random.device, dtype=torch.int64)[:, None]
    table[torch.arange(width, device=random.device) * page_size >= lengths] = -1
    seq_lens = (lengths + torch.arange(1 - drafts, 1, device=random.device)).clamp(min=0).flatten()
    return {"block_table": table.to(index), "seq_lens": seq_lens.to(index)}


def scores(random, lengths, heads=64, page_size=64, drafts=1, index=torch.int32, columns=None):
    """Slots past the lengths hold NaN."""
    columns, tokens = columns or max(lengths, default=0) + 3, len(lengths) * drafts
    table = token_table(random, lengths, page_size, drafts, index, columns)
    cache = empty_cache("indexer", table["block_table"].numel() + 1, page_size, random.device)
    for pages, length in zip(table["block_table"], lengths, strict=True):
        keys = torch.arange(length, device=random.device)
        slots = pages[keys // page_size] * page_size + keys % page_size
        reference.append_latent(cache, *new_rows(random, "indexer", length), slots)
    queries = {"q": random.normal((tokens, heads, 128), E4M3), "weights": random.normal((tokens, heads))}
    return {"logits": random.normal((tokens, columns))} | queries | {"cache": cache} | table


def choice(
    random, lengths, k=50, dtype=F32, levels=None, page_size=None, drafts=1, index=torch.int32, columns=None
):
    """With `levels`, the logits take only so many values. Those past the lengths are NaN."""
    columns = columns or max(lengths, default=0) + 3
    args = token_table(random, lengths, page_size or 16, drafts, index, columns)
    shape = len(lengths) * drafts, columns
    logits = random.integers(shape, 0, levels).float() if levels else random.normal(shape)
    logits[torch.arange(columns, device=random.device) >= args["seq_lens"][:, None]] = torch.nan
    table = {"page_size": page_size} if page_size else {"block_table": None}
    return {"logits": logits.to(dtype), "k": k} | args | table


def typical(make, random, batch, **parameters):
    return make(
        random, (3 + random.permutation(batch) * 23 % 90).tolist(), columns=96, page_size=16, **parameters
    )


def append_cases():
    case = partial(Case, "append_latent")
    yield case("typical", append, batch=3)
    yield case("empty", append, batch=0)
    for layout, dtype in zip(LAYOUTS, (F32, F16, BF16), strict=True):
        yield case(layout, append, layout=layout, dtype=dtype, batch=21, index=torch.int32, sanitize=True)
        yield case(f"{layout}-powers", append, layout=layout, page_size=48, power_of_two=True)


def score_cases():
    case = partial(Case, "indexer_logits")
    yield case("typical", partial(typical, scores), batch=2, heads=4)
    yield case("empty", partial(typical, scores), batch=0)
    yield case("tile-edges", scores, lengths=[0, 1, 15, 16, 17, 63, 64, 65, 129], sanitize=True)
    yield case("drafts", scores, lengths=[130, 1], drafts=3, heads=32, page_size=48, index=torch.int64)
    for drafts in (2, 4):
        yield case(f"drafts{drafts}", scores, lengths=[65, 0, 1, 2500], drafts=drafts, heads=9, sanitize=True)
    yield case("no-keys", scores, lengths=[0, 0])
    yield case("round-the-ring", scores, lengths=[9000, 3, 7000], heads=5, sanitize=True)
    yield case("many-tokens", scores, lengths=[token * 7 % 20 for token in range(70)], heads=1, page_size=16)
    yield case("long", scores, lengths=[131072] * 9 + [0, 777, 100001], large=True)
    yield case("batch300", scores, lengths=[token * 37 % 9000 for token in range(300)], drafts=2, large=True)


def choice_cases():
    case = partial(Case, "topk_indices")
    yield case("typical", partial(typical, choice), batch=2, k=20)
    yield case("empty", partial(typical, choice), batch=0)
    yield case("around-k", choice, lengths=[0, 1, 49, 50, 51, 600], sanitize=True)
    yield case("whole-rows", lambda random: {"logits": random.normal((2, 1025), F16), "k": 1})
    yield case("slots", choice, lengths=[2100, 700], k=2048, page_size=48, drafts=2, index=torch.int64)
    yield case("cluster", choice, lengths=[40000, 900], k=2048, page_size=64, sanitize=True)
    yield case("cluster-ties", choice, lengths=[33000, 17000], k=2000, levels=40, sanitize=True)
    yield case("marks-in-scratch", choice, lengths=[270000, *[900] * 6], k=700)
    yield case("large-k", choice, lengths=[9000, 4100], k=4097, page_size=16, sanitize=True)
    yield case("bf16-ties", choice, lengths=[17000], k=3000, dtype=BF16)
    for levels in (1, 3):
        yield case(f"levels{levels}", choice, lengths=[5000, 1500], k=1100, levels=levels, sanitize=True)
    for batch in (1, 16, 64, 256):
        lengths = [131072 - token * 7919 % 131072 for token in range(batch)]
        yield case(f"batch{batch}", choice, lengths=lengths, k=2048, page_size=64, large=True)
    yield case("long-ties", choice, lengths=[2**22, 70000], k=2048, levels=5, large=True)


CASES = [*append_cases(), *score_cases(), *choice_cases()]
