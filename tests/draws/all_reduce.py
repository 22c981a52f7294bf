"""Random calls of all_reduce, by a rank that is the last to arrive."""

from cases import all_reduce


def arrival(draw):
    ranks, two_shot, dtype = 1 + draw.size(7), draw.flag(), draw.float_dtype()
    channels, payload = draw.size(2 * draw.wide), draw.size(1024 * draw.wide, 16)
    # What two steps can carry
    most = channels * payload * (ranks if two_shot else 2) // dtype.itemsize
    batch = draw.choice((1, 2, 4))
    message = {"batch": batch, "columns": draw.size(most // batch), "dtype": dtype}
    buffers = {"channels": channels, "payload": payload, "steps": draw.choice((0, 10, 2**32 - 2))}
    rank = draw.choice(range(ranks))
    return all_reduce.arrival(draw.tensors, **message, **buffers, ranks=ranks, rank=rank, two_shot=two_shot)


DRAWS = {"all_reduce": arrival}
