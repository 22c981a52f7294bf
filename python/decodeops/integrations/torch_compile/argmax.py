"""`argmax` over the last dimension becomes `decodeops.argmax`."""

import math

import torch
from torch.fx import Node

from decodeops.integrations.torch_compile._graph import Site, is_in_memory, is_last_dim, match, typical

# Inductor gives a row of an argmax to one block, which is slow for a long row. A short one does not repay
# the extra kernel that widens our result.
_FEWEST_COLUMNS = 16384
# With more rows, Inductor's blocks begin to fill a GPU, and fusing the producer saves it a pass over them.
_MOST_UNFUSED_ROWS = 64

aten = torch.ops.aten


def replace(site: Site) -> Node | None:
    if not (call := match(site.root, "argmax", "input", dim=None, keepdim=False)):
        return None
    logits, dim, keepdim = call
    (x,) = site.operands(logits)
    site.require(is_last_dim(0 if dim is None else dim, x), "not over the last dimension")
    site.require(isinstance(keepdim, bool), "keepdim is not a constant")
    site.require(x.numel() < 2**31, "too large")
    *outer, columns = map(typical, x.shape)
    site.prefer(columns >= _FEWEST_COLUMNS, "the rows are short")
    site.prefer(typical(x.stride(-1)) == 1, "the rows would be copied")
    site.prefer(math.prod(outer) <= _MOST_UNFUSED_ROWS or is_in_memory(logits), "Inductor can fuse it")

    ids = site.emit(aten.to.dtype, site.emit(torch.ops.decodeops.argmax.default, logits), torch.int64)
    return site.emit(aten.unsqueeze.default, ids, -1) if keepdim else ids
