"""FlashInfer's BatchMLAPagedAttentionWrapper, on its back end for Hopper."""

from collections.abc import Iterator

from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from benchmark.cases.attention import AttentionInputs
from benchmark.cases.latent import LATENT_SIZE, ROPE_SIZE, LatentAttention, split
from benchmark.contenders import Call
from benchmark.contenders.flashinfer import new_workspace, refusing_unbuilt_modules


def default(case: LatentAttention, inputs: AttentionInputs) -> Iterator[Call]:
    wrapper = BatchMLAPagedAttentionWrapper(new_workspace(inputs), backend="fa3")
    with refusing_unbuilt_modules():
        wrapper.plan(
            qo_indptr=inputs.q_indptr,
            kv_indptr=inputs.kv_indptr,
            kv_indices=inputs.kv_indices,
            kv_len_arr=inputs.seq_lens,
            num_heads=case.q_heads,
            head_dim_ckv=LATENT_SIZE,
            head_dim_kpe=ROPE_SIZE,
            page_size=inputs.k.shape[1],
            causal=case.q_len > 1,
            sm_scale=case.sm_scale,
            q_data_type=inputs.q.dtype,
            kv_data_type=case.cache_dtype,
        )

    def run(q: Tensor, cache: Tensor) -> Tensor:
        out: Tensor = wrapper.run(query=split(q), kv_cache=split(cache[:, :, 0]))
        return out

    yield Call(run, (inputs.q, inputs.k))
