"""The least time that a call can take on an H200."""

BYTES_PER_SECOND = 4.7e12
FLOPS = 800e12  # with 16-bit operands, and twice that with 8-bit ones


def memory_microseconds(bytes_moved: int) -> float:
    return 1e6 * bytes_moved / BYTES_PER_SECOND


def microseconds(bytes_moved: int, flops: int = 0, eight_bit: bool = False) -> float:
    return max(memory_microseconds(bytes_moved), 1e6 * flops / (2 * FLOPS if eight_bit else FLOPS))
