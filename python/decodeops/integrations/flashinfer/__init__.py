"""FlashInfer's batch decode wrapper, on `gqa_paged_decode`. FlashInfer itself is not needed.

Names, defaults and the order of arguments are FlashInfer's. docs/flashinfer.md lists the differences.
"""

import math
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from decodeops._dtypes import FLOATS, FP8S
from decodeops.integrations.flashinfer._page_table import (
    GraphBuffers,
    PageTable,
    check_page_table,
    request_lengths,
    uniform_q_indptr,
)
from decodeops.ops.attention import gqa_paged_decode_out

__all__ = ["BatchDecodeWithPagedKVCacheWrapper"]

_BACKENDS = ("auto", "fa2", "fa3")  # The others read the page table in ways of their own

PagedCache = Tensor | tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Plan:
    table: PageTable
    q_indptr: Tensor | None
    q_len: int
    q_shape: tuple[int, int, int]
    page_shape: tuple[int, int, int]  # [page_size, Hkv, D]
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    sm_scale: float
    window_left: int
    soft_cap: float | None
    alibi_slopes: Tensor | None
    has_sinks: bool | None
    batch_invariant: bool


class BatchDecodeWithPagedKVCacheWrapper:
    """Decode attention over a paged cache: `plan` once a step, then `run` once a layer.

    Args:
        float_workspace_buffer: Only names the device, so it may be empty.
        kv_layout: "NHD" for pages of [page_size, Hkv, D], or "HND" for [Hkv, page_size, D].
        use_cuda_graph: Make `plan` copy the page table into the three buffers, which fix the batch size. A
            captured `run` then follows each new plan.
        use_tensor_cores, backend: Choose among FlashInfer's kernels. Here one kernel serves them all.
        batch_invariant: Make a token's bits independent of the rest of the batch.

    Raises:
        NotImplementedError: Here or in any method, for an argument that asks for what decodeops lacks.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        _refuse(jit_args=jit_args is not None, jit_kwargs=bool(jit_kwargs))
        _expect_supported("backend", backend, _BACKENDS)
        if kv_layout not in ("NHD", "HND"):
            raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
        self.device = float_workspace_buffer.device
        self.use_tensor_cores = use_tensor_cores
        self.is_cuda_graph_enabled = use_cuda_graph
        self._kv_layout = kv_layout
        self._batch_invariant = batch_invariant
        self._plan: _Plan | None = None
        self._buffers = (
            GraphBuffers(
                self.device, paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer
            )
            if use_cuda_graph
            else None
        )
        # Never freed or replaced, since a graph may have captured their addresses.
        self._alibi_slopes: dict[int, Tensor] = {}

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: str | torch.dtype | None = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Takes the page table and options for the `run` calls that follow. A refused plan changes nothing.

        Args:
            indptr: [B + 1]. Request b's pages are `indices[indptr[b]:indptr[b + 1]]`.
            indices: The page ids. Like `indptr` and `last_page_len`, they may be on the host.
            last_page_len: [B], the tokens in each request's last page.
            pos_encoding_mode: "NONE" or "ALIBI". Neither has a use for `rope_scale` or `rope_theta`.
            window_left: How many keys before its own a query sees, or -1 for all.
            logits_soft_cap: None or 0 for no cap.
            data_type: Stands in for `q_data_type` and `kv_data_type` where they are None.
            seq_lens: Must agree with the page table. Checking that is the only wait for the device.
            fixed_split_size, disable_split_kv: Ask for batch invariance, and get it by `batch_invariant`.
            q_len_per_req: Query tokens in each request, up to 32. They are its last keys, masked causally.
            has_sinks: Whether every `run` must have `sinks`, or none may.
        """
        logits = self._logits(
            num_qo_heads, head_dim, pos_encoding_mode, window_left, logits_soft_cap, sm_scale
        )
        _expect_supported("window_right", window_right, (0,))
        _refuse(
            block_tables=block_tables is not None,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        if q_len_per_req > 1:
            _expect_supported("is_causal", is_causal, (None, True))
        if q_len_per_req < 1:
            raise ValueError(f"q_len_per_req must be at least 1, got {q_len_per_req}")
        q_dtype, kv_dtype = _dtypes(q_data_type or data_type, kv_data_type or data_type, o_data_type)

        requests = check_page_table(indptr, indices, last_page_len)
        lengths = request_lengths(indptr, last_page_len.to(indptr.device), page_size)
        if seq_lens is not None and seq_lens.tolist() != lengths.tolist():
            raise ValueError("seq_lens must be the lengths that indptr and last_page_len give")
        table = PageTable(indptr, indices, lengths)
        if self._buffers is not None:
            table, q_indptr = self._buffers.fill(table, last_page_len, q_len_per_req, non_blocking)
        else:
            table = PageTable(*(part.to(self.device, non_blocking=non_blocking) for part in table))
            q_indptr = uniform_q_indptr(requests, q_len_per_req, self.device)

        self._plan = _Plan(
            table=table,
            q_indptr=q_indptr,
            q_len=q_len_per_req,
            q_shape=(requests * q_len_per_req, num_qo_heads, head_dim),
            page_shape=(page_size, num_kv_heads, head_dim),
            q_dtype=q_dtype,
            kv_dtype=kv_dtype,
            has_sinks=has_sinks,
            batch_invariant=self._batch_invariant or disable_split_kv or (fixed_split_size or 0) > 0,
            **logits,
        )

    def _logits(
        self, heads: int, head_dim: int, mode: str, window_left: int, cap: float | None, scale: float | None
    ) -> dict[str, Any]:
        """The fields of a plan that `forward` sets too."""
        _expect_supported("pos_encoding_mode", mode, ("NONE", "ALIBI"))
        if mode == "ALIBI" and cap:  # FlashInfer caps the biased logit, and scales it twice
            raise NotImplementedError("logits_soft_cap is not supported with pos_encoding_mode='ALIBI'")
        if mode == "ALIBI" and heads not in self._alibi_slopes:
            self._alibi_slopes[heads] = _alibi_slopes(heads, self.device)
        return {
            "sm_scale": head_dim**-0.5 if scale is None else scale,
            "window_left": window_left,
            "soft_cap": cap or None,
            "alibi_slopes": self._alibi_slopes[heads] if mode == "ALIBI" else None,
        }

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: object,
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attention of q over the planned pages: the output, and with `return_lse` its base-2 LSE too.

        Args:
            q: [B * q_len_per_req, Hq, D].
            paged_kv_cache: A pair of K and V, or the two stacked in dimension 1. With a page size of 1, that
                dimension may be left out.
            q_scale, k_scale, v_scale: The real tensor is the stored one times this single value.
            out: Shaped as q, to take the output.
            lse: fp32 [B * q_len_per_req, Hq], to take the LSE.
            enable_pdl: Changes only speed in FlashInfer. Here, launches are dependent wherever they can be.
            window_left, q_len_per_req: Must be as planned, if given.
            sinks: [Hq]. One more logit for each head, in natural-log units, whose value is 0.
        """
        if args:
            raise NotImplementedError("positional arguments for a custom kernel are not supported")
        _refuse(
            skip_softmax_threshold_scale_factor=bool(skip_softmax_threshold_scale_factor),
            kv_cache_sf=kv_cache_sf is not None,
        )
        if (plan := self._plan) is None:
            raise RuntimeError("plan() must be called before run()")
        if sinks is not None and plan.alibi_slopes is not None:  # No FlashInfer kernel gives this a meaning
            raise NotImplementedError("sinks is not supported with pos_encoding_mode='ALIBI'")
        k_cache, v_cache = _token_major(paged_kv_cache, self._kv_layout)
        _expect_planned("q's shape", tuple(q.shape), plan.q_shape)
        _expect_planned("q's dtype", q.dtype, plan.q_dtype)
        _expect_planned(
            "paged_kv_cache's page size, heads and head size", tuple(k_cache.shape[1:]), plan.page_shape
        )
        _expect_planned("paged_kv_cache's dtype", k_cache.dtype, plan.kv_dtype)
        _expect_planned("window_left", window_left, plan.window_left)
        _expect_planned("q_len_per_req", q_len_per_req, plan.q_len)
        _expect_planned("the presence of sinks", sinks is not None, plan.has_sinks)

        k_factor, k_tensor = _split_scale("k_scale", k_scale, q.device)
        v_factor, v_tensor = _split_scale("v_scale", v_scale, q.device)
        if v_factor != 1:
            v_tensor = q.new_full((1,), v_factor, dtype=torch.float32)
        if out is None:
            out = q.new_empty(q.shape)
        if lse is None and return_lse:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)

        gqa_paged_decode_out(
            out,
            lse,
            q,
            k_cache,
            v_cache,
            plan.table.indptr,
            plan.table.indices,
            plan.sm_scale * (1 if q_scale is None else q_scale) * k_factor,
            seq_lens=plan.table.lengths,
            lse_base2=True,
            q_indptr=plan.q_indptr,
            max_q_len=plan.q_len,
            k_scale=k_tensor,
            v_scale=v_tensor,
            window=plan.window_left + 1 if plan.window_left >= 0 else None,
            soft_cap=plan.soft_cap,
            sinks=sinks,
            alibi_slopes=plan.alibi_slopes,
            batch_invariant=plan.batch_invariant,
        )
        if lse is not None and plan.alibi_slopes is not None:
            # FlashInfer counts a query's position from the end of the prefix, which raises all its logits.
            prefixes = (plan.table.lengths - plan.q_len).repeat_interleave(plan.q_len)
            lse.addr_(prefixes.float(), plan.alibi_slopes, alpha=math.log2(math.e))
        return (out, lse) if return_lse and lse is not None else out

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The older form of `run`. As in FlashInfer, its options replace the plan's, defaults included."""
        if (plan := self._plan) is None:
            raise RuntimeError("begin_forward() must be called before forward()")
        logits = self._logits(*plan.q_shape[1:], pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._plan = replace(plan, **logits)
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse
        )

    def end_forward(self) -> None:
        """A plan holds nothing that must be released."""

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


def _refuse(**asked_for: bool) -> None:
    for name, asked in asked_for.items():
        if asked:
            raise NotImplementedError(f"{name} is not supported")


def _expect_supported(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise NotImplementedError(
            f"{name}={value!r} is not supported, only {', '.join(map(repr, supported))}"
        )


def _expect_planned(what: str, given: object, planned: object) -> None:
    if given is not None and planned is not None and given != planned:
        raise ValueError(f"{what} must be {planned} as planned, got {given}")


def _dtypes(
    q: str | torch.dtype | None, kv: str | torch.dtype | None, out: str | torch.dtype | None
) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of q and of the cache."""
    q_dtype, kv_dtype, out_dtype = (
        getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype for dtype in (q, kv or q, out or q)
    )
    _expect_supported("q_data_type", q_dtype, FLOATS)
    _expect_supported("kv_data_type", kv_dtype, (q_dtype,) if q_dtype == torch.float32 else (q_dtype, *FP8S))
    _expect_supported("o_data_type", out_dtype, (q_dtype,))
    assert isinstance(q_dtype, torch.dtype) and isinstance(kv_dtype, torch.dtype)
    return q_dtype, kv_dtype


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """ALiBi's geometric series for a power of two of heads. Further heads fall between its first terms."""
    whole = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(-8 / whole * torch.where(head < whole, head + 1, head - whole + 0.5))


def _token_major(cache: PagedCache, layout: str) -> tuple[Tensor, Tensor]:
    """K and V as views of [pages, page_size, Hkv, D]."""
    if isinstance(cache, Tensor):
        if cache.dim() not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(f"paged_kv_cache must be a pair, or [pages, 2, ...], got {list(cache.shape)}")
        cache = cache[:, 0], cache[:, 1]

    def view(half: Tensor) -> Tensor:
        if half.dim() == 3:
            return half.unsqueeze(1)
        return half.transpose(1, 2) if layout == "HND" else half

    k, v = cache
    return view(k), view(v)


def _split_scale(
    name: str, scale: float | Tensor | None, device: torch.device
) -> tuple[float, Tensor | None]:
    """A scale as a factor that the host knows, and one that only the device does."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"{name} must be a single value, got a tensor of shape {list(scale.shape)}")
        if scale.device == device:
            return 1, scale
    return 1 if scale is None else float(scale), None
