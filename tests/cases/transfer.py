"""Cases of transfer_kv. A warp copies 2 KB at a time, and a launch takes 64 pairs of pools."""

import torch

from cases.case import Case
from support.tensors import BF16, E4M3, F16, F32

# SGLang's orders in memory of Layers, Pages, Slots in a page, and Heads.
LAYOUTS = {"layer_first": "LPSH", "page_first": "PSLH", "page_first_direct": "PLSH", "page_head": "PHSL"}


def layers_of(buffer, layout):
    """A view [pages, page_size, heads, head_size] for each layer."""
    return list(buffer.permute(*(LAYOUTS[layout].index(axis) for axis in "LPSH"), 4))


def buffer(random, layout, layers, slots, page_size, heads, head_size, dtype):
    sizes = {"L": layers, "P": slots // page_size, "S": page_size, "H": heads}
    return random.normal((*(sizes[axis] for axis in LAYOUTS[layout]), head_size), dtype)


def pools(random, layout, layers, slots, page_size, *entry):
    """With no layout, each layer is a tensor [slots, heads, head_size] of its own."""
    if layout is None:
        return [random.normal((slots, *entry[:2]), entry[2]) for _ in range(layers)]
    return layers_of(buffer(random, layout, layers, slots, page_size, *entry), layout)


def transfer(
    random,
    batch=5,
    layers=2,
    entry=(2, 16, BF16),
    layouts=(None, None),
    page_sizes=(4, 4),
    run=1,
    index=torch.int64,
    **options,
):
    """The `batch` entries come in runs of neighbouring slots."""
    slots = 12 * max(2, batch // 8)
    args = {}
    for side, layout, page_size in zip(("dst", "src"), layouts, page_sizes, strict=True):
        args[side] = pools(random, layout, layers, slots, page_size, *entry)
        starts = run * random.permutation(slots // run)[: batch // run, None]
        args[f"{side}_slots"] = (starts + torch.arange(run, device=random.device)).flatten().to(index)
    return args | options


def unlike_pairs(random):
    """Pools that cannot share a launch, in turns."""
    parts = [
        transfer(random, entry=entry) for entry in ((2, 16, BF16), (1, 24, E4M3), (2, 16, BF16), (3, 4, F32))
    ]
    return parts[0] | {side: [pool for part in parts for pool in part[side]] for side in ("dst", "src")}


def cases():
    def case(name, make=transfer, **parameters):
        return Case("transfer_kv", name, make, **parameters)

    entries = {
        "8B": (1, 8, E4M3),
        "24B": (3, 4, F16),
        "mla": (1, 576, BF16),
        "2KB": (8, 128, BF16),
        "fp8-mla": (1, 656, E4M3),
        "9KB": (9, 260, F32),
    }
    for name, entry in entries.items():
        yield case(name, entry=entry, batch=11, sanitize=name in ("24B", "mla"))
    for layout in LAYOUTS:
        yield case(f"to-{layout}", layouts=(layout, None), layers=3, batch=12, run=4)
        yield case(f"from-{layout}", layouts=(None, layout), layers=3, batch=12, run=2, index=torch.int32)
    yield case("two-page-sizes", layouts=("page_head", "page_first_direct"), page_sizes=(3, 4), batch=20)
    for max_blocks in (1, 3, 2**31 - 1):
        yield case(f"{max_blocks}-blocks", entry=entries["2KB"], batch=40, max_blocks=max_blocks)
    yield case("one-tensor", layers=1)
    yield case("130-pairs", layers=130, batch=9, entry=(1, 8, F16))
    yield case("no-pairs", layers=0)
    yield case("unlike-pairs", unlike_pairs)
    yield case("typical", batch=5)
    yield case("empty", batch=0)
    yield case("8192-entries", entry=entries["2KB"], batch=8192, large=True)


CASES = list(cases())
