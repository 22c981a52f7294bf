"""Random calls of the rope family."""

from cases import rope
from draws.attention import cache_write


def rotation(draw, head_size):
    width = draw.choice((head_size, draw.size(head_size, 2), draw.size(max(head_size, 16), 16)))
    return {"width": min(width, head_size), "table_dtype": draw.float_dtype(), "interleaved": draw.flag()}


def plain(draw):
    heads, head_size = (draw.size(33), draw.size(9, least=0)), draw.size(512, 8)
    return rope.rope(
        draw.tensors, draw.rows(), heads, head_size, dtype=draw.float_dtype(), **rotation(draw, head_size)
    )


def appending(draw):
    write = cache_write(draw)
    norms = {"norms": draw.choice(("", "q", "k", "qk")), "norm_dtype": draw.float_dtype()}
    heads = draw.size(33), draw.size(9)
    return rope.rope_append(draw.tensors, heads=heads, **write, **norms, **rotation(draw, write["head_size"]))


DRAWS = {"rope": plain, "rope_append_kv": appending}
