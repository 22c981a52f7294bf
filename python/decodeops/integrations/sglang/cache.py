"""Attention over a cache as SGLang's Triton kernels take it: a row for each token, named by flat indices."""

from typing import Any

import torch
from torch import Tensor

from decodeops import gqa_paged_decode_out, mla_paged_decode_out
from decodeops._dtypes import FP8S
from decodeops.integrations._fallback import first_set_option
from decodeops.reference.attention import MAX_HEAD_SIZE
from decodeops.reference.mla import LATENT_SIZE, ROPE_SIZE

_MLA_SIZES = [LATENT_SIZE, ROPE_SIZE]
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
        q_latent, q_rope = q.split(_MLA_SIZES, dim=2)
        latent, rope = keys.split(_MLA_SIZES, dim=2)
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
    keys, values = list(k_buffer.shape[1:]), list(v_buffer.shape[1:])
    if has_mla:
        if logit_cap or sinks is not None or q.itemsize != 2:
            return "MLA with a soft cap, sinks or an fp32 query"
        is_readable = keys == [1, LATENT_SIZE + ROPE_SIZE] and values == [1, LATENT_SIZE]
    else:
        if q.shape[2] % 8 or q.shape[2] > MAX_HEAD_SIZE:
            return f"head size {q.shape[2]}"
        is_readable = len(keys) == 2 and keys == values
    if not is_readable:
        return f"a cache with keys of {keys} and values of {values}"
    cache_dtypes = (q.dtype, *FP8S) if q.itemsize == 2 else (q.dtype,)
    if k_buffer.dtype not in cache_dtypes or v_buffer.dtype != k_buffer.dtype or o.dtype != q.dtype:
        return f"a {q.dtype} query with a {k_buffer.dtype} cache and a {o.dtype} output"
    return None
