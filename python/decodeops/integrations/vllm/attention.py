"""vLLM's FlashAttention back end, less its decode rows. The cache's layout and writes stay that one's."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from decodeops import gqa_paged_decode_out
from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations._rows import Cache, Rows, leading_rows

_FP8 = torch.float8_e4m3fn


class DecodeopsBackend(FlashAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["DecodeopsImpl"]:
        return DecodeopsImpl

    @staticmethod
    def get_builder_cls() -> type["DecodeopsMetadataBuilder"]:
        return DecodeopsMetadataBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # The builder bounds queries by the host's lengths


@dataclass
class DecodeopsMetadata(FlashAttentionMetadata):
    """The inherited fields describe the whole batch. Without `ours`, all of it is FlashAttention's."""

    ours: Rows | None = None
    rest: FlashAttentionMetadata | None = None  # The rows after ours, if there are any


class DecodeopsMetadataBuilder(FlashAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # A graph cannot move the boundary of the two parts
    supports_update_block_table = False

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.aot_schedule = False  # FlashAttention's plan would be for rows that it does not get
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> DecodeopsMetadata:
        common = common_attn_metadata
        whole = super().build(common_prefix_len, common, fast_build)
        metadata = DecodeopsMetadata(**vars(whole))
        if feature := self._unsupported(whole, common_prefix_len):
            log_fallback("attention", f"{feature} is not supported")
            return metadata

        longest = min(max(whole.max_query_len, 1), self.reorder_batch_threshold)
        requests, prefills, tokens, prefill_tokens = split_decodes_and_prefills(common, longest)
        if prefills and envs.VLLM_BATCH_INVARIANT:
            # Where a prompt is cut into chunks depends on the batch, and a short chunk passes for a decode.
            # So a token's bits are its own only if one kernel takes them all.
            table = whole.block_table[:, : -(-whole.max_seq_len // self.block_size)]
            counts = common.num_reqs, whole.num_actual_tokens
            metadata.ours = leading_rows(
                *counts, table, whole.seq_lens, whole.query_start_loc, whole.max_query_len
            )
        elif requests:
            metadata.ours = leading_rows(
                requests, tokens, whole.block_table, whole.seq_lens, whole.query_start_loc, longest
            )
            if prefills:
                metadata.rest = replace(
                    whole,
                    num_actual_tokens=prefill_tokens,
                    query_start_loc=whole.query_start_loc[requests:] - tokens,
                    seq_lens=whole.seq_lens[requests:],
                    block_table=whole.block_table[requests:],
                )
        return metadata

    def _unsupported(self, whole: FlashAttentionMetadata, common_prefix_len: int) -> str | None:
        features = {
            "attention that is not causal": whole.causal is not True,
            "cascade attention": common_prefix_len > 0,
            "decode context parallelism": self.dcp_world_size > 1,
            "a window with a visible prefix": self.rswa_window is not None,
            "a bidirectional prefix": self.model_config.is_mm_prefix_lm,
            "a mask by document": getattr(self, "use_doc_segments", False),  # Not in 0.26
        }
        return first_used(features)


class DecodeopsImpl(FlashAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_fp8_cache = self.kv_cache_dtype.startswith("fp8")
        # Over an FP8 cache FlashAttention needs an FP8 query, and we need it unrounded. So the layer is told
        # not to quantise it, and `_flash_attention` does that for its own rows.
        self.stock_needs_fp8_query: bool = self.has_fp8_cache and self.supports_quant_query_input
        if self.stock_needs_fp8_query:
            self.supports_quant_query_input: bool = False

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: DecodeopsMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("decodeops attention does not quantise its output")
        if attn_metadata is None:  # The profiling run
            return output.zero_()
        if attn_metadata.ours is None:
            return self._flash_attention(layer, query, key, value, kv_cache, attn_metadata, output)

        self._decode(layer, query, kv_cache, attn_metadata.ours, output)
        if attn_metadata.rest is not None:
            rest = slice(attn_metadata.ours.tokens, None)  # Causal rows read the cache, not `key` and `value`
            self._flash_attention(layer, query[rest], key, value, kv_cache, attn_metadata.rest, output[rest])
        return output

    def cache_of(self, layer: Any, kv_cache: Tensor) -> Cache:
        cache = kv_cache.view(_FP8) if self.has_fp8_cache else kv_cache
        k, v = cache.transpose(1, 2).split(self.head_size, dim=-1)
        return Cache(k, v, layer._k_scale, layer._v_scale) if self.has_fp8_cache else Cache(k, v)

    @property
    def window(self) -> int | None:
        earlier_keys, _ = self.sliding_window
        return earlier_keys + 1 if earlier_keys >= 0 else None

    def _decode(self, layer: Any, query: Tensor, kv_cache: Tensor, rows: Rows, output: Tensor) -> None:
        cache = self.cache_of(layer, kv_cache)
        gqa_paged_decode_out(
            output[: rows.tokens],
            None,
            query[: rows.tokens],
            cache.k,
            cache.v,
            None,
            rows.table,
            self.scale,
            seq_lens=rows.seq_lens,
            q_indptr=rows.q_indptr,
            max_q_len=rows.max_q_len,
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
            window=self.window,
            soft_cap=self.logits_soft_cap or None,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            batch_invariant=self.batch_invariant_enabled,
        )

    def _flash_attention(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: FlashAttentionMetadata,
        output: Tensor,
    ) -> Tensor:
        stock = self
        if self.stock_needs_fp8_query:
            stock = copy.copy(self)  # At each call, since a model may set `scale` as late as its forward pass
            stock.supports_quant_query_input = True
            scales = layer._q_scale.view(-1, 1)  # One, or one for each KV head
            largest = torch.finfo(_FP8).max
            scaled = query.reshape(len(query), len(scales), -1) / scales
            query = scaled.clamp_(-largest, largest).to(_FP8).view(query.shape)
        return FlashAttentionImpl.forward(stock, layer, query, key, value, kv_cache, metadata, output)
