"""All-reduce for tensor-parallel decoding, set up from a torch.distributed group."""

import atexit
import inspect
import itertools
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

import decodeops
from decodeops._dtypes import FLOATS
from decodeops.reference.all_reduce import DISAGREED, HEADER_BYTES, LATE

MAX_RANKS = 8
MAX_BYTES = 2**28  # 2^27 elements of 16 bits, the most that the op takes
MAX_TIMEOUT = 3600.0
_CHANNELS = 16
_PAYLOAD_BYTES = 32768
# Two shots cost a second wait. It is taken to be worth about this much of a rank's traffic.
_BYTES_FOR_A_WAIT = 512 * 1024
_TRIAL_SECONDS = 10.0
_RELEASE_SECONDS = 2.0

_T = TypeVar("_T")


def new_buffer(ranks: int, device: torch.device | str) -> Tensor:
    """One rank's buffer for `decodeops.all_reduce`. It takes about 1 MiB for each rank."""
    shape = _CHANNELS, 2, ranks, HEADER_BYTES + _PAYLOAD_BYTES
    return torch.zeros(shape, dtype=torch.uint8, device=device)


class Communicator:
    """Sums tensors over a group: small ones by `decodeops.all_reduce`, and the rest by torch.distributed.

    Every rank of the group must create it at the same time, with the same `max_bytes`. It lives until it is
    closed, by `close`, by the end of a `with` block, or by the end of the process.

    Args:
        group: By default the whole world.
        device: This rank's. By default the current GPU, or the CPU if there is none.
        max_bytes: Larger messages go to torch.distributed.
        timeout: How many seconds the kernel waits for another rank. torch.distributed has its own.

    Attributes:
        fallback_reason: Why every message goes to torch.distributed, or None. It is the same on all ranks.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        *,
        max_bytes: int = 8 * 2**20,
        timeout: float = 60.0,
    ) -> None:
        if not 0 <= max_bytes <= MAX_BYTES:
            raise ValueError(f"Communicator: max_bytes must be from 0 to {MAX_BYTES}, got {max_bytes}")
        if not 0 < timeout <= MAX_TIMEOUT:
            raise ValueError(
                f"Communicator: timeout must be above 0 and at most {MAX_TIMEOUT:g} seconds, got {timeout}"
            )
        self.group, self.max_bytes, self.timeout = group, max_bytes, timeout
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("Communicator: group must be one that this process is in, got another")
        self.device = _indexed(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if len(set(limits := self._gather(max_bytes))) > 1:
            raise ValueError(f"Communicator: max_bytes must be the same on all ranks, got {limits}")

        self._buffers: list[Tensor] = []
        # On the host, so that looking at it does not wait for the GPU.
        self._faults = torch.zeros((self.ranks, 2), dtype=torch.int32, device="cpu", pin_memory=self._has_gpu)
        self.fallback_reason = _obstacle(self._gather(_place_of(self.device))) or self._connect()
        with torch.inference_mode(False):
            self._turn = torch.empty(0, device=self.device)
        torch._dynamo.mark_static_address(self._turn)  # Or writing it would rule out CUDA graphs
        self._key = next(_keys)
        _open[self._key] = self

    def all_reduce(self, x: Tensor, *, two_shot: bool | None = None) -> None:
        """Replaces `x` with the sum of every rank's, in the current stream. Calls must not overlap.

        Args:
            x: Of the same shape and dtype on all ranks.
            two_shot: How the kernel does it, by default chosen by size. The bits are the same either way.

        Raises:
            RuntimeError: As `check` does, for an earlier call.
        """
        if torch.compiler.is_compiling():
            torch.ops.decodeops_distributed.all_reduce(x, self._turn, self._key, two_shot)
            return
        if self._key not in _open:
            raise RuntimeError(_CLOSED)
        if x.device != self.device:
            raise RuntimeError(
                f"all_reduce: x must be on {self.device} as the communicator is, got {x.device}"
            )
        self.check()
        if self.uses_kernel(x):
            two_shot = _prefers_two_shots(x.nbytes, self.ranks) if two_shot is None else two_shot
            self._launch(torch.atleast_1d(x), two_shot, self.timeout)
        else:
            dense = x.contiguous()
            dist.all_reduce(dense, group=self.group)
            x.copy_(dense)

    def uses_kernel(self, x: Tensor) -> bool:
        return bool(self._buffers) and x.dtype in FLOATS and x.nbytes <= self.max_bytes

    def check(self) -> None:
        """Raises a RuntimeError if a kernel has given up on another rank, now and ever after.

        It does not wait for the GPU. So call it once a step's results have reached the host, above all when
        the step is a replayed graph.
        """
        for rank, faults in enumerate(self._faults.tolist()):
            if faults[DISAGREED]:
                raise self._broken(f"rank {rank} came with another size, dtype or two_shot")
            if faults[LATE]:
                raise self._broken(f"rank {rank} did not arrive within {self.timeout:g} s")

    def close(self) -> None:
        """Waits for this rank's GPU, and frees the buffers. No graph that uses them may run again."""
        if _open.pop(self._key, None) is not None:
            self._disconnect()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _has_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _broken(self, cause: str) -> RuntimeError:
        return RuntimeError(
            f"all_reduce: {cause}. Rank {self.rank}'s results are NaN until all ranks reconnect"
        )

    def _launch(self, x: Tensor, two_shot: bool, timeout: float) -> None:
        decodeops.all_reduce(x, self._buffers, self._faults, self.rank, two_shot=two_shot, timeout=timeout)

    def _gather(self, mine: _T) -> list[_T]:
        everyones = [mine] * self.ranks
        with torch.cuda.device(self.device if self._has_gpu else -1):  # NCCL sends from the current GPU
            dist.all_gather_object(everyones, mine, group=self.group)
        return everyones

    def _connect(self) -> str | None:
        """Maps every rank's buffer and tries them out. Says why not, if that fails on any rank."""
        handles: list[list[_Handle | None]] = []

        def share() -> None:
            self._buffers = [new_buffer(self.ranks, self.device)]
            torch.cuda.synchronize(self.device)
            # torch counts on one reader for each handle.
            handles.append(
                [None if i == self.rank else reduce_tensor(self._buffers[0]) for i in range(self.ranks)]
            )

        def map_peers() -> None:
            mine = [offered[self.rank] for offered in self._gather(handles[0])]
            self._buffers = [_mapped(handle, self.device) if handle else self._buffers[0] for handle in mine]

        def try_out() -> None:
            """Some machines report peer access that does not work."""
            x = torch.full((2**16,), self.rank, dtype=torch.float32, device=self.device)
            self._launch(x, two_shot=True, timeout=_TRIAL_SECONDS)
            if not x.eq(sum(range(self.ranks))).all():
                raise RuntimeError("a trial sum came out wrong")

        reason = self._failure_of(share) or self._failure_of(map_peers) or self._failure_of(try_out)
        if reason:
            self._disconnect()
            self._faults.zero_()
        return reason

    def _failure_of(self, step: Callable[[], None]) -> str | None:
        """Takes a step on all ranks, and gives them all the first error among them."""
        try:
            step()
            mine = None
        except RuntimeError as error:
            mine = f"rank {self.rank} could not share GPU memory: {error}"
        return next(filter(None, self._gather(mine)), None)

    def _disconnect(self) -> None:
        """Needs no collective, so it works after a rank has died and after the group is gone."""
        if not self._buffers:
            return
        torch.cuda.synchronize(self.device)
        without_buffer = torch.cuda.memory_allocated(self.device) - self._buffers[0].nbytes
        self._buffers = []
        # torch holds this rank's buffer back until the others have let go of it too.
        deadline = time.monotonic() + _RELEASE_SECONDS
        while torch.cuda.memory_allocated(self.device) > without_buffer and time.monotonic() < deadline:
            time.sleep(0.005)
            torch.cuda.ipc_collect()


def _indexed(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device


def _prefers_two_shots(size: int, ranks: int) -> bool:
    one_shot_traffic = (ranks - 1) * size
    return one_shot_traffic - 2 * one_shot_traffic / ranks > _BYTES_FOR_A_WAIT


class _Place(NamedTuple):
    """Where a rank runs. GPUs go by their UUIDs, since each process may number them in its own way."""

    node: str
    gpu: str | None = None
    reaches: frozenset[str] = frozenset()


def _place_of(device: torch.device) -> _Place:
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # Host names alone need not differ
    node = socket.gethostname() + (boot_id.read_text() if boot_id.exists() else "")
    if device.type != "cuda":
        return _Place(node)
    gpus = [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]
    own = device.index
    reaches = (gpu for i, gpu in enumerate(gpus) if i == own or torch.cuda.can_device_access_peer(own, i))
    return _Place(node, gpus[own], frozenset(reaches))


def _obstacle(places: Sequence[_Place]) -> str | None:
    """What keeps these ranks from mapping one another's memory, if anything."""
    if not 2 <= len(places) <= MAX_RANKS:
        return f"the kernel takes 2 to {MAX_RANKS} ranks, and the group has {len(places)}"
    if len({place.node for place in places}) > 1:
        return "the ranks are on several nodes"
    for rank, place in enumerate(places):
        if place.gpu is None:
            return f"rank {rank} is not on a GPU"
    for (rank, place), (peer, other) in itertools.permutations(enumerate(places), 2):
        if other.gpu not in place.reaches:
            return f"rank {rank} cannot see rank {peer}'s GPU, or has no peer access to it"
    return None


_Handle = tuple[Callable[..., Tensor], tuple[Any, ...]]


def _mapped(handle: _Handle, device: torch.device) -> Tensor:
    """Opens it on the GPU that will write to it, not on its owner's. That also turns on peer access."""
    rebuild, arguments = handle
    named = inspect.signature(rebuild).bind(*arguments).arguments
    return rebuild(**named | {"storage_device": device.index})


_CLOSED = "all_reduce: the communicator has been closed"
_keys = itertools.count()
_open: dict[int, Communicator] = {}


@atexit.register
def _close_all() -> None:
    for communicator in list(_open.values()):
        communicator.close()


# What torch.compile sees. It must not see the buffers: it may run an op on copies of what the op writes.
# A call claims to write `turn`, which keeps the calls in order, and keeps one whose sum this rank ignores.
def _all_reduce_by_key(x: Tensor, turn: Tensor, key: int, two_shot: bool | None) -> None:
    if key not in _open:
        raise RuntimeError(_CLOSED)
    _open[key].all_reduce(x, two_shot=two_shot)


_OP = "decodeops_distributed::all_reduce"
torch.library.define(_OP, "(Tensor(a!) x, Tensor(b!) turn, int key, bool? two_shot) -> ()")
torch.library.impl(_OP, "default", _all_reduce_by_key)
torch.library.register_fake(_OP, lambda x, turn, key, two_shot: None)
