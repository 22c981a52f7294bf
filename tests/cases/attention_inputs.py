"""Makes the arguments of the attention family's ops. Whatever an op must not read holds NaN or -1."""

import math
from itertools import accumulate

import torch
from torch.nn.utils.rnn import pad_sequence

from decodeops.reference.attention import result_dtype
from support.tensors import BF16, F32, embedded, poisoned

LAYOUTS = ("token-major", "head-major", "interleaved", "interleaved-pages", "mixed")


def lay_out(k, v, layout):
    """The caches [pages, page_size, Hkv, D] in one of the physical orders that engines use."""

    def head_major(cache):
        return cache.transpose(1, 2).contiguous().transpose(1, 2)

    match layout:
        case "token-major":
            return k, v
        case "head-major":
            return head_major(k), head_major(v)
        case "interleaved":  # [pages, Hkv, page_size, 2 * D]
            return head_major(torch.cat([k, v], dim=3)).split(k.shape[3], dim=3)
        case "interleaved-pages":  # [pages, 2, page_size, Hkv, D]
            return torch.stack([k, v], dim=1).unbind(1)
        case "mixed":
            return head_major(k), embedded(v)
    raise ValueError(layout)


def _scales(random, kind, kv_heads, dtype, names=("k_scale", "v_scale")):
    shape = {"scalar": (), "tensor": (1,), "head": (kv_heads,)}[kind]
    return {name: random.uniform(shape, 0.3, 1.5, dtype) for name in names}


def _mask(random, kind, q_lens, tokens, max_q_len):
    """For "tree", each token sees itself and its ancestors. For "any", it sees whatever chance gives."""
    mask = random.uniform((tokens, max_q_len)).cpu() < 0.5
    if kind == "tree":
        chances = random.uniform((tokens,)).tolist()
        for first, count in zip(accumulate(q_lens, initial=0), q_lens, strict=False):
            tree = mask[first : first + count, :count]
            tree.copy_(torch.eye(count))
            for node in range(1, count):
                tree[node] |= tree[int(chances[first + node] * node)]
    return mask.to(random.device)


def decode(
    random,
    lengths,
    *,
    table="block",
    heads=(4, 2),
    head_size=64,
    dtype=BF16,
    cache=None,
    page_size=16,
    layout="token-major",
    index=torch.int32,
    width=0,
    starts=None,
    q_lens=None,
    spare_tokens=0,
    mask=None,
    scales=None,
    sinks=False,
    alibi=False,
    option_dtype=F32,
    **options,
):
    """Arguments of `flash_decode` if `table` is "dense", and of `gqa_paged_decode` if "block" or "flat".

    `width` is the least size of a block table's rows, or of a dense cache's S. `starts` pad a dense cache on
    the left. `options` go to the op as they are, and replace what would be made: `seq_lens=None` leaves
    the lengths out.
    """
    q_heads, kv_heads = heads

    def indices(values):
        return torch.as_tensor(values).to(random.device, index)

    if table == "dense":
        page_count, page_size = len(lengths), max([width, *lengths])
        pages = [torch.tensor([request]) for request in range(page_count)]
    else:
        counts = [math.ceil(length / page_size) for length in lengths]
        page_count = sum(counts) + 2
        pages = list(random.permutation(page_count).cpu()[2:].split(counts))

    unread = torch.ones(page_count, page_size, 1, 1, dtype=torch.bool)
    counts_and_starts = q_lens or [1] * len(lengths), starts or [0] * len(lengths)
    for own_pages, length, new, start in zip(pages, lengths, *counts_and_starts, strict=True):
        first = min(length, max(start, length - new + 1 - options.get("window", length)))
        keys = torch.arange(first, length)
        unread[own_pages[keys // page_size], keys % page_size] = False
        own_pages[: first // max(page_size, 1)] = -1
    unread = unread.to(random.device)
    shape = (page_count, page_size, kv_heads, head_size)
    k, v = (random.normal(shape).masked_fill_(unread, math.nan).to(cache or dtype) for _ in range(2))
    k, v = lay_out(k, v, layout)

    tokens = len(lengths) if q_lens is None else sum(q_lens) + spare_tokens
    args = {"q": random.normal((tokens, q_heads, head_size), dtype), "seq_lens": indices(lengths)}
    if table == "dense":
        args |= {"k": k, "v": v} | ({} if starts is None else {"seq_starts": indices(starts)})
    elif table == "flat":
        args |= {"k_cache": k, "v_cache": v, "kv_indptr": indices([0, *accumulate(counts)])}
        args["kv_indices"] = indices([page for own_pages in pages for page in own_pages.tolist()])
    else:
        rows = pad_sequence([*pages, torch.full((width,), -1)], batch_first=True, padding_value=-1)[:-1]
        args |= {"k_cache": k, "v_cache": v, "kv_indptr": None, "kv_indices": indices(rows)}

    if q_lens is not None:
        max_q_len = options.get("max_q_len", max([1, *q_lens]))
        args |= {"q_indptr": indices([0, *accumulate(q_lens)]), "max_q_len": max_q_len}
        args["q"][sum(q_lens) :] = math.nan
        if mask:
            args["tree_mask"] = _mask(random, mask, q_lens, tokens, max_q_len)
    if scales:
        args |= _scales(random, scales, kv_heads, option_dtype, ("k_scale", "v_scale", "q_scale"))
    if sinks:
        args["sinks"] = random.uniform((q_heads,), -2, 6, option_dtype)
    if alibi:
        args["alibi_slopes"] = (2 ** random.uniform((q_heads,), -8, -1)).to(option_dtype)
    return args | options


def decode_op(table):
    return "flash_decode" if table == "dense" else "gqa_paged_decode"


def typical_decode(random, batch, **parameters):
    """Every option at once, with shapes that stay the same from seed to seed while the lengths move."""
    lengths = (3 + random.permutation(batch) * 29 % 90).tolist()
    q_lens = [1 + request % 3 for request in range(batch)]
    fixed = {"page_size": 8, "width": 96, "max_q_len": 3, "window": 70, "soft_cap": 20.0, "sm_scale": 0.1}
    tensors = {"mask": "tree", "scales": "head", "sinks": True, "alibi": True}
    if parameters.get("table") == "dense":
        tensors["starts"] = [request % 5 for request in range(batch)]
    return decode(random, lengths, **{"q_lens": q_lens} | fixed | tensors | parameters)


def states(random, batch=5, parts=2, heads=3, head_size=64, dtype=BF16, offset=0.0, **options):
    """Arguments of `merge_states`. One part in five is empty, by either infinity, and holds NaN."""
    v = random.normal((batch, parts, heads, head_size), dtype)
    s = 2 * random.normal((batch, parts, heads)) + offset
    chance = random.uniform(s.shape)
    s[chance < 0.2] = -math.inf
    s[chance < 0.05] = math.inf
    v[s.isinf()] = math.nan
    return {"v": v, "s": s, **options}


def two_states(random, **parameters):
    """Arguments of `merge_state`."""
    args = states(random, parts=2, **parameters)
    v, s = args.pop("v"), args.pop("s")
    if args.get("lse_head_major"):
        s = s.transpose(0, 2)
    parts = {"v_a": v[:, 0], "s_a": s[:, 0], "v_b": v[:, 1], "s_b": s[:, 1]}
    return {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()} | args


def with_out(make):
    """Turns a maker of an op's arguments into one for its out form."""

    def make_with_out(random, lse=True, strided=False, **parameters):
        args = make(random, **parameters)
        like = args["q"] if "q" in args else args["v_a"]
        lse_shape = like.shape[:2] if "q" in args else args["s_a"].shape
        out, lse_out = (
            poisoned(like.shape, result_dtype(like), like.device),
            poisoned(lse_shape, F32, like.device),
        )
        if strided:
            out, lse_out = embedded(out, aligned=False), embedded(lse_out, aligned=False, inner_step=3)
        return {"out": out, "lse": lse_out if lse else None} | args

    return make_with_out


def append(
    random,
    batch=7,
    kv_heads=2,
    head_size=64,
    dtype=BF16,
    cache=None,
    page_size=4,
    layout="token-major",
    index=torch.int64,
    scales=None,
    option_dtype=F32,
):
    """Arguments of `append_kv`, with values from below FP8's range to above it. Some slots do not exist."""
    page_count = batch // page_size + 2
    capacity = page_count * page_size
    caches = (random.normal((page_count, page_size, kv_heads, head_size), cache or dtype) for _ in range(2))
    k_cache, v_cache = lay_out(*caches, layout)
    shape = (batch, kv_heads, head_size)
    k, v = ((random.normal(shape) * 2 ** random.uniform(shape, -14, 10)).to(dtype) for _ in range(2))
    slots = random.permutation(capacity)[:batch]
    slots[1::8], slots[3::8], slots[5::8] = -1, capacity, torch.iinfo(index).min
    args = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots.to(index)}
    return args | (_scales(random, scales, kv_heads, option_dtype) if scales else {})
