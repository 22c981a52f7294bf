"""Which of SGLang's caches our ops can read, and attention over one whose tokens flat indices name."""

from typing import Any

import torch
from torch import Tensor

from decodeops import gqa_paged_decode_out, mla_paged_decode_out
from decodeops._dtypes import FP8S
from decodeops.integrations._fallback import first_set_option
from decodeops.reference.attention import MAX_HEAD_SIZE
from decodeops.reference.mla import LATENT_SIZES, ROPE_SIZE, split_latent

CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, *FP8S)
# Keywords that say how a Triton kernel should divide its work, and nothing of the result.
_TUNING = (
    "page_size", "use_pdl", "enable_lean", "lean_", "uneven_batch", "stop_at_request_splits",
    "extend_seq_lens_cpu", "bf16_dot",
)  # fmt: skip


def attend(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    indices: tuple[Tensor, Tensor],
    sm_scale: float,
    k_scale: float = 1,
    v_scale: float = 1,
    *,
    has_mla: bool,
    **options: Any,
) -> None:
    """`indices` name tokens, whatever the page size. Options that are None are left out."""
    options = {name: value for name, value in options.items() if value is not None}
    value_scale = None if v_scale == 1 else q.new_full((1,), v_scale, dtype=torch.float32)
    if has_mla:  # The values are a part of the keys, so one scale reaches both
        q_latent, q_rope = split_latent(q)
        latent, rope = split_latent(keys)
        scale = sm_scale * k_scale / v_scale
        mla_paged_decode_out(
            out, lse, q_latent, q_rope, latent, rope, *indices, scale, kv_scale=value_scale, **options
        )
    else:
        caches = keys.unsqueeze(1), values.unsqueeze(1)
        gqa_paged_decode_out(
            out, lse, q, *caches, *indices, sm_scale * k_scale, v_scale=value_scale, **options
        )


def unsupported(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    has_mla: bool = False,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    **others: Any,
) -> str | None:
    """What keeps `attend` from a call of SGLang's, if anything."""
    if name := first_set_option(others, _TUNING):
        return f"the option {name}"
    if xai_temperature_len > 0:
        return "the option xai_temperature_len"
    if has_mla and (logit_cap or sinks is not None):
        return "MLA with a soft cap or sinks"
    if o.dtype != q.dtype:
        return "an output of another dtype"
    shapes = list(k_buffer.shape[1:]), list(v_buffer.shape[1:])
    return unreadable(q.dtype, *shapes, k_buffer.dtype, v_buffer.dtype, has_mla=has_mla)


def unreadable(
    q_dtype: torch.dtype,
    keys: list[int],
    values: list[int],
    k_dtype: torch.dtype,
    v_dtype: torch.dtype,
    *,
    has_mla: bool,
) -> str | None:
    """What keeps our ops from a cache in which a token's keys and values have these shapes, if anything."""
    is_latent = any((keys, values) == ([1, size + ROPE_SIZE], [1, size]) for size in LATENT_SIZES)
    if not (is_latent if has_mla else len(keys) == 2 and keys == values):
        return f"a cache with keys of {keys} and values of {values}"
    if not has_mla and (keys[1] % 8 or keys[1] > MAX_HEAD_SIZE):
        return f"head size {keys[1]}"
    is_16_bit = q_dtype in (torch.float16, torch.bfloat16)
    cache_dtypes = (q_dtype, *FP8S) if is_16_bit else (q_dtype,) * (q_dtype == torch.float32 and not has_mla)
    if k_dtype not in cache_dtypes or v_dtype != k_dtype:
        return f"a {q_dtype} query with a {k_dtype} cache"
    return None
