"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011)."""

from collections.abc import Sequence

from torch import Tensor

_WORD = 0xFFFFFFFF


def split_words(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The low and high 32 bits of each integer, as an int64 holds it."""
    return numbers.long() & _WORD, numbers.long() >> 32 & _WORD


def philox(key: Sequence[Tensor], counter: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four random words from a key of two and a counter of four. Words are int64 tensors that broadcast."""
    (key_0, key_1), (x, y, z, w) = key, counter
    for _ in range(10):
        (a_low, a_high), (b_low, b_high) = split_words(0xD2511F53 * x), split_words(0xCD9E8D57 * z)
        x, y, z, w = b_high ^ y ^ key_0, b_low, a_high ^ w ^ key_1, a_low
        key_0, key_1 = (key_0 + 0x9E3779B9) & _WORD, (key_1 + 0xBB67AE85) & _WORD
    return x, y, z, w
