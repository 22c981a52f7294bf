"""A transfer is exact. This one goes entry by entry."""

from oracles.expected import Expected


def transfer_kv(dst, src, dst_slots, src_slots, **options):
    expected = []
    for i, (target, source) in enumerate(zip(dst, src, strict=True)):
        after = target.cpu().double().contiguous()
        entries, new_entries = after.flatten(0, -3), source.cpu().double().flatten(0, -3)
        for to, origin in zip(dst_slots.tolist(), src_slots.tolist(), strict=True):
            if to in range(len(entries)) and origin in range(len(new_entries)):
                entries[to] = new_entries[origin]
        expected.append(Expected(f"dst[{i}]", after, target.dtype))
    return expected


ORACLES = {"transfer_kv": transfer_kv}
