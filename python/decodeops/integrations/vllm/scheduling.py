"""Keeps a request out of a small batch in which another one writes a block of its prefix.

vLLM offers a block to its prefix cache when it schedules the block's last token, so a new request may read in
the same step what another writes. Separate kernels write all keys before any is read. `decoder_layers` does
not, and a CUDA graph cannot tell such a batch from any other. So the new request waits for one step.
"""

from functools import wraps
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager

from decodeops.models.persistent import MOST_TOKENS


class _Write(NamedTuple):
    request_id: str
    first_token: int
    tokens: int


def keep_unwritten_blocks_apart() -> None:
    start, allocate = KVCacheManager.new_step_starts, KVCacheManager.allocate_slots

    @wraps(start)
    def new_step_starts(self: Any) -> None:
        self.decodeops_writes = []
        start(self)

    @wraps(allocate)
    def allocate_slots(
        self: Any,
        request: Any,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        writes = vars(self).setdefault("decodeops_writes", [])
        is_small = len(writes) < MOST_TOKENS
        if (
            is_small
            and num_new_computed_tokens
            and _conflicts(self, writes, num_new_tokens, new_computed_blocks)
        ):
            return None
        blocks = allocate(
            self, request, num_new_tokens, num_new_computed_tokens, new_computed_blocks, *rest, **options
        )
        if is_small and blocks is not None and num_new_tokens:
            first_token = request.num_computed_tokens + num_new_computed_tokens
            writes.append(_Write(request.request_id, first_token, num_new_tokens))
        return blocks

    KVCacheManager.new_step_starts, KVCacheManager.allocate_slots = new_step_starts, allocate_slots


def _conflicts(cache: Any, writes: list[_Write], tokens: int, prefix: Any) -> bool:
    if tokens + sum(write.tokens for write in writes) > MOST_TOKENS:
        return False
    written = {
        block.block_id
        for manager in cache.coordinator.single_type_managers
        for write in writes
        for block in manager.req_to_blocks.get(write.request_id, [])[
            write.first_token // manager.block_size :
        ]
        if not block.is_null
    }
    return any(block.block_id in written for group in prefix.blocks for block in group)
