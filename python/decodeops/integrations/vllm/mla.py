"""The decode rows of vLLM's latent attention. Its prefill, projections and cache writes stay vLLM's."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from decodeops import mla_paged_decode
from decodeops.integrations._rows import Rows, leading_rows
from decodeops.reference.mla import LATENT_SIZES, ROPE_SIZE, split_latent


class MlaBackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["MlaImpl"]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type["MlaMetadataBuilder"]:
        return MlaMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [size + ROPE_SIZE for size in LATENT_SIZES]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # The builder bounds queries by the host's lengths

    @classmethod
    def supports_combination(cls, *_: Any, **__: Any) -> str | None:
        parallel = get_current_vllm_config().parallel_config
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            return "context parallelism is not supported"
        return None


@dataclass
class DecodeRows(MLACommonDecodeMetadata):
    rows: Rows


class MlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # A graph cannot move the boundary of the two parts
    query_len_support = QueryLenSupport.VARLEN

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLACommonMetadata:
        common = common_attn_metadata
        metadata = super().build(common_prefix_len, common, fast_build)
        table, lengths = common.block_table_tensor, common.seq_lens
        if metadata.num_prefills and envs.VLLM_BATCH_INVARIANT:
            # One kernel takes every token, as without MLA.
            table = table[:, : -(-common.max_seq_len // self.page_size)]
            counts = metadata.num_decodes, metadata.num_decode_tokens = (
                common.num_reqs,
                common.num_actual_tokens,
            )
            rows = leading_rows(*counts, table, lengths, common.query_start_loc, common.max_query_len)
            metadata.num_prefills, metadata.prefill = 0, None
        elif metadata.num_decodes:
            longest = min(max(common.max_query_len, 1), self.reorder_batch_threshold)
            counts = metadata.num_decodes, metadata.num_decode_tokens
            rows = leading_rows(*counts, table, lengths, common.query_start_loc, longest)
        else:
            return metadata
        metadata.decode = DecodeRows(rows.table, rows.seq_lens, None, rows)
        return metadata


class MlaImpl(MLACommonImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor]:
        rows, has_fp8_cache = attn_metadata.decode.rows, self.kv_cache_dtype.startswith("fp8")
        cache = kv_c_and_k_pe_cache.view(torch.float8_e4m3fn) if has_fp8_cache else kv_c_and_k_pe_cache
        q_latent, q_rope = split_latent(q) if isinstance(q, Tensor) else q
        latent_cache, rope_cache = split_latent(cache)
        return mla_paged_decode(
            q_latent,
            q_rope,
            latent_cache,
            rope_cache,
            None,
            rows.table,
            self.scale,
            seq_lens=rows.seq_lens,
            q_indptr=rows.q_indptr,
            max_q_len=rows.max_q_len,
            kv_scale=layer._k_scale if has_fp8_cache else None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
