"""Moving scattered cache entries, in bf16."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal

DTYPE = torch.bfloat16
WITHIN_GPU, TO_HOST, FROM_HOST = "GPU to GPU", "GPU to host", "host to GPU"


class TransferInputs(NamedTuple):
    src: Tensor  # [K and V, layers, pages, page_size, heads, head_size], in any order in memory
    dst_slots: Tensor
    src_slots: Tensor


@dataclass(frozen=True, kw_only=True)
class Transfer(Case):
    link: str
    entries: int
    layers: int = 1
    mla: bool = False
    page_size: int = 1  # whole pages move, from and to random places in pools of twice their size
    page_first: bool = False  # the host keeps a page's layers together
    from_l2: bool = True  # one input set: all but the short transfers are larger than L2, or do not use it

    @property
    def pool_shape(self) -> tuple[int, ...]:
        parts, *entry = (1, 1, 576) if self.mla else (2, 8, 128)
        return parts, self.layers, 2 * self.entries // self.page_size, self.page_size, *entry

    @property
    def payload_bytes(self) -> int:
        return math.prod(self.pool_shape) // 2 * DTYPE.itemsize

    @property
    def bytes_moved(self) -> int:
        return self.payload_bytes * (2 if self.link == WITHIN_GPU else 1)

    @property
    def bound_microseconds(self) -> float | None:
        return super().bound_microseconds if self.link == WITHIN_GPU else None

    def _zeros(self, device: torch.device, on_host: bool) -> Tensor:
        if not on_host:
            return torch.zeros(self.pool_shape, dtype=DTYPE, device=device)
        memory = torch.zeros(self.pool_shape, dtype=DTYPE, pin_memory=True)
        parts, layers, pages, *page = self.pool_shape
        return memory.view(parts, pages, layers, *page).transpose(1, 2) if self.page_first else memory

    def new_dst(self, inputs: TransferInputs) -> Tensor:
        return self._zeros(inputs.dst_slots.device, self.link == TO_HOST)

    def make_inputs(self, generator: torch.Generator) -> TransferInputs:
        def slots() -> Tensor:
            pages = torch.randperm(self.pool_shape[2], device=generator.device, generator=generator)
            return (
                pages[::2, None] * self.page_size + torch.arange(self.page_size, device=pages.device)
            ).flatten()

        src = self._zeros(generator.device, self.link == FROM_HOST)
        return TransferInputs(src.copy_(normal(generator, *self.pool_shape, dtype=DTYPE)), slots(), slots())

    def reference(self, inputs: TransferInputs) -> Tensor:
        src = inputs.src.to(inputs.src_slots.device).flatten(2, 3)
        return torch.zeros_like(src).index_copy_(2, inputs.dst_slots, src[:, :, inputs.src_slots])

    def error(self, result: Any, expected: Tensor) -> float:
        return float(not torch.equal(result.to(expected.device).flatten(2, 3), expected))


def _cases(link: str, entries: int) -> list[Transfer]:
    cases = [
        Transfer(name=f"{entries} entries of 2 KB, K and V", link=link, entries=entries),
        Transfer(name="64 entries of 2 KB, K and V", link=link, entries=64),
        Transfer(name=f"{4 * entries} MLA entries", link=link, entries=4 * entries, mla=True),
    ]
    if link != FROM_HOST:  # an engine loads layer by layer
        name = f"{entries // 32} entries of 2 KB, 32 layers"
        cases.append(
            Transfer(name=name, link=link, entries=entries // 32, layers=32, page_first=link == TO_HOST)
        )
    return cases


_PAGES: dict[str, Any] = {"page_size": 64, "copy_engine": True}
_ENGINE_CASES = [
    Transfer(name="128 pages of 64, one layer, to the GPU", link=FROM_HOST, entries=8192, **_PAGES),
    Transfer(
        name="4 pages of 64, 32 layers, to the host",
        link=TO_HOST,
        entries=256,
        layers=32,
        page_first=True,
        **_PAGES,
    ),
]
_CONTENDERS = ("decodeops", "sgl-kernel")

SUITES = [
    Suite("transfer-gpu", f"transfer_kv, {WITHIN_GPU}", _cases(WITHIN_GPU, 32768), _CONTENDERS),
    Suite("transfer-to-host", f"transfer_kv, {TO_HOST}", _cases(TO_HOST, 8192), _CONTENDERS),
    Suite("transfer-from-host", f"transfer_kv, {FROM_HOST}", _cases(FROM_HOST, 8192), _CONTENDERS),
    Suite("transfer-engine", "transfer_kv by the copy engine", _ENGINE_CASES, _CONTENDERS),
]
