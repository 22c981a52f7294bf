"""vLLM 0.26's FlashAttention-3.

Only its op libraries are loaded. Importing the package would take longer than timing it, and would need
all of the engine's dependencies.
"""

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata, util
from pathlib import Path

import torch
from torch import Tensor

from benchmark.cases.attention import Attention, AttentionInputs
from benchmark.contenders import FP8_MATH_TOLERANCE, TOLERANCE, Call


def _package_folder() -> Path:
    spec = util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'vllm'")
    return Path(next(iter(spec.submodule_search_locations)))


PACKAGE = _package_folder()
VERSION = metadata.version("vllm")
SCALAR_TYPES = runpy.run_path(str(PACKAGE / "scalar_type.py"))["scalar_types"]
torch.ops.load_library(str(PACKAGE / "_C_stable_libtorch.abi3.so"))
torch.ops.load_library(str(PACKAGE / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so"))

# The engine's settings in CUDA graphs and outside them.
FA3_SPLITS = {"up to 32 splits": 32, "its own choice of splits": 0}


def plan_fa3(
    case: Attention, inputs: AttentionInputs, key_dim: int, value_dim: int, splits: int
) -> Callable[..., tuple[Tensor, ...]]:
    """FlashAttention-3 with its schedule made, as a function of q, k and v."""
    common = {
        "cu_seqlens_q": inputs.q_indptr,
        "seqused_k": inputs.seq_lens,
        "max_seqlen_q": case.q_len,
        "max_seqlen_k": max(case.lengths),
        "is_causal": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "num_splits": splits,
        "sm_margin": 0,
    } | dict.fromkeys(("cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa"))
    schedule = torch.ops._vllm_fa3_C.get_scheduler_metadata(
        batch_size=case.batch,
        num_heads=case.q_heads,
        num_heads_k=case.kv_heads,
        headdim=key_dim,
        headdim_v=value_dim,
        qkv_dtype=case.cache_dtype,
        page_size=inputs.k.shape[1],
        max_seqlen_k_new=0,
        has_softcap=False,
        **common,
    )
    scale = torch.ones(case.batch, case.kv_heads, device=inputs.q.device) if case.is_fp8 else None
    return partial(
        torch.ops._vllm_fa3_C.fwd,
        page_table=inputs.block_table,
        softmax_scale=case.sm_scale,
        softcap=0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=schedule,
        cp_world_size=1,
        cp_rank=0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), scale),
        **dict.fromkeys(("k_new", "v_new", "q_v", "out", "kv_batch_idx", "s_aux", "cp_tot_seqused_k")),
        **dict.fromkeys(("rotary_cos", "rotary_sin", "seqlens_rotary")),
        **common,
    )


def _run_fa3(forward: Callable[..., tuple[Tensor, ...]], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return forward(q, k, v)[0]


def fa3(case: Attention, inputs: AttentionInputs) -> Iterator[Call]:
    # An FP8 cache needs an FP8 query. The engine fuses that cast into another kernel, so it is not timed.
    arguments = inputs.q.to(case.cache_dtype), inputs.k, inputs.v
    for setting, splits in FA3_SPLITS.items():
        run = partial(_run_fa3, plan_fa3(case, inputs, case.head_dim, case.head_dim, splits))
        yield Call(run, arguments, setting, FP8_MATH_TOLERANCE if case.is_fp8 else TOLERANCE)
