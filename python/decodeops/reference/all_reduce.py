"""The sum of a tensor over ranks, which talk through one another's buffers.

A buffer is [channels, 2, senders] of mailboxes. In each step of a channel, every rank writes to its mailbox
at every rank, stamps them with the step's number, and waits for the stamps on its own. Odd and even steps
have a set of mailboxes each. On the CPU, ranks are threads, or processes that share the buffers.
"""

import functools
import math
import time
from collections.abc import Generator, Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor

HEADER_BYTES = 128  # A mailbox's payload follows them
STEP, SIGNATURE, GIVEN_UP = range(3)  # The 32-bit words of a header
LATE, DISAGREED = range(2)  # The columns of `faults`
_VECTOR_BYTES = 16
_PART_BYTES = 512  # A part is a multiple of this, unless it fills its mailbox
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def headers(buffer: Tensor) -> Tensor:
    return buffer[..., :HEADER_BYTES].view(torch.uint32)


class Participant:
    """One rank's side of a call. `run` yields whenever it has to wait, so one thread can play many."""

    def __init__(
        self, x: Tensor, buffers: Sequence[Tensor], faults: Tensor, rank: int, two_shot: bool, timeout: float
    ) -> None:
        self.x, self.buffers, self.faults = x, buffers, faults
        self.rank, self.ranks, self.two_shot, self.timeout = rank, len(buffers), two_shot, timeout
        self.signature = x.numel() << 3 | _DTYPE_CODES[x.dtype] << 1 | two_shot
        self.headers = [headers(buffer) for buffer in buffers]

    def run(self) -> Iterator[None]:
        """Pads x to whole vectors, cuts it into tiles, and deals those out to the channels."""
        channels, _, _, mailbox_bytes = self.buffers[0].shape
        width, parts = self.x.element_size(), self.ranks if self.two_shot else 1
        message = torch.nn.functional.pad(self.x.flatten(), (0, -self.x.nbytes % _VECTOR_BYTES // width))
        even_part = math.ceil(message.nbytes / (channels * parts * _PART_BYTES)) * _PART_BYTES
        part = min(even_part, mailbox_bytes - HEADER_BYTES) // width

        tiles = message.split(part * parts)
        for channel in range(channels):
            for tile in tiles[channel::channels]:
                try:
                    tile.copy_((yield from self._reduce(channel, tile, part)))
                except ConnectionError:
                    tile.fill_(math.nan)
        self.x.copy_(message[: self.x.numel()].view(self.x.shape))

    def _reduce(self, channel: int, tile: Tensor, part: int) -> Generator[None, None, Tensor]:
        ranks = range(self.ranks)
        shares = [tile[owner * part :][:part] if self.two_shot else tile for owner in ranks]
        terms = yield from self._exchange(channel, shares)
        size = len(shares[self.rank])
        total = functools.reduce(torch.add, (term[:size].float() for term in terms)).to(tile.dtype)
        if not self.two_shot:
            return total
        totals = yield from self._exchange(channel, [total for _ in ranks])
        return torch.cat([totals[owner][: len(shares[owner])] for owner in ranks])

    def _exchange(self, channel: int, letters: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        """Sends each rank its letter, and returns the payloads of the mailboxes in which theirs have come."""
        own = self.headers[self.rank]
        if own[0, 0, self.rank, GIVEN_UP].item():
            raise ConnectionError
        even, odd = own[channel, :, self.rank, STEP].tolist()
        step = ((odd if odd == even + 1 else even) + 1) % 2**32
        mailbox = channel, step % 2, self.rank
        for receiver, letter in enumerate(letters):
            self._payload(receiver, *mailbox)[: len(letter)] = letter
            self.headers[receiver][mailbox][SIGNATURE] = self.signature
            self.headers[receiver][mailbox][STEP] = step

        stamps, deadline = own[channel, step % 2], time.monotonic() + self.timeout
        while True:
            has_time = time.monotonic() < deadline
            arrived = stamps[:, STEP] == step
            if (disagreed := arrived & (stamps[:, SIGNATURE] != self.signature)).any():
                self._give_up(disagreed, DISAGREED)
            if arrived.all():
                return [self._payload(self.rank, channel, step % 2, sender) for sender in range(self.ranks)]
            if not has_time:
                self._give_up(~arrived, LATE)
            yield

    def _give_up(self, senders: Tensor, fault: int) -> NoReturn:
        self.faults[senders, fault] = 1
        self.headers[self.rank][0, 0, self.rank, GIVEN_UP] = 1 + fault
        raise ConnectionError

    def _payload(self, receiver: int, *mailbox: int) -> Tensor:
        return self.buffers[receiver][mailbox][HEADER_BYTES:].view(self.x.dtype)


def all_reduce(
    x: Tensor,
    buffers: Sequence[Tensor],
    faults: Tensor,
    rank: int,
    *,
    two_shot: bool = False,
    timeout: float = 60.0,
) -> None:
    """Replaces `x` with the sum of every rank's, added in fp32 in the order of the ranks and rounded once."""
    if x.numel() > 0:
        for _ in Participant(x, buffers, faults, rank, two_shot, timeout).run():
            time.sleep(1e-4)
