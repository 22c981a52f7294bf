"""vLLM 0.26's FlashAttention-3 and Marlin.

Only its two op libraries are loaded. Importing the package would take longer than timing it, and would need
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
from benchmark.cases.gemv import Int4, Int4Inputs, Nvfp4, Nvfp4Inputs
from benchmark.contenders import FP8_MATH_TOLERANCE, TOLERANCE, Call, RefusedError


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

FA3_MAX_SPLITS = 32  # the engine's setting for CUDA graphs


def plan_fa3(
    case: Attention, inputs: AttentionInputs, key_dim: int, value_dim: int, splits: int = FA3_MAX_SPLITS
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


def fa3(case: Attention, inputs: AttentionInputs) -> Iterator[Call]:
    forward = plan_fa3(case, inputs, case.head_dim, case.head_dim)
    # An FP8 cache needs an FP8 query. The engine fuses that cast into another kernel, so it is not timed.
    yield Call(
        lambda q, k, v: forward(q, k, v)[0],
        (inputs.q.to(case.cache_dtype), inputs.k, inputs.v),
        tolerance=FP8_MATH_TOLERANCE if case.is_fp8 else TOLERANCE,
    )


def _transpose_tiles(scales: Tensor, side: int) -> Tensor:
    return scales.reshape(-1, side, side).mT.reshape(scales.shape)


def _marlin_fp4_scales(scales: Tensor) -> Tensor:
    """[n, blocks] of e4m3 as Marlin reads them: times 128, unsigned, with five exponent bits."""
    halves = _transpose_tiles(_transpose_tiles(scales.half().T, 8), 2) * 128
    return (halves.view(torch.int16) >> 7).to(torch.uint8).view(torch.float8_e4m3fn)


def marlin(case: Int4 | Nvfp4, inputs: Int4Inputs | Nvfp4Inputs) -> Iterator[Call]:
    device = inputs.x.device
    codes = inputs.weight.view(torch.uint8)
    if isinstance(inputs, Nvfp4Inputs):
        weight_type, scales = SCALAR_TYPES.float4_e2m1f, _marlin_fp4_scales(inputs.scales)
        # The kernel leaves to the global scale both that 128 and the change of exponent bias from FP4's.
        global_scale = inputs.alpha / torch.finfo(case.dtype).smallest_normal / 128
    elif inputs.zeros is None:
        weight_type, scales, global_scale = SCALAR_TYPES.uint4b8, _transpose_tiles(inputs.scales.T, 8), None
        codes = codes ^ 0x88
    else:
        raise RefusedError("the adapter takes symmetric weights")

    no_order = torch.empty(0, dtype=torch.int32, device=device)
    gptq_codes = codes.view(torch.int32).T.contiguous()
    weight = torch.ops._C.gptq_marlin_repack(gptq_codes, no_order, case.k, case.n, 4, False)
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    gemm = partial(
        torch.ops._C.marlin_gemm,
        global_scale=global_scale,
        workspace=torch.zeros(multiprocessors, dtype=torch.int32, device=device),
        b_type_id=weight_type.id,
        size_m=case.m,
        size_n=case.n,
        size_k=case.k,
        is_k_full=True,
        use_atomic_add=False,
        is_zp_float=False,
        **dict.fromkeys(("a_scales", "b_zeros_or_none", "g_idx_or_none", "perm_or_none")),
    )

    def run(x: Tensor, weight: Tensor, scales: Tensor, fp32_reduce: bool) -> Tensor:
        return gemm(x, None, weight, None, scales, use_fp32_reduce=fp32_reduce)

    yield Call(partial(run, fp32_reduce=True), (inputs.x, weight, scales), setting="fp32 reduction")
    yield Call(partial(run, fp32_reduce=False), (inputs.x, weight, scales), setting="16-bit reduction")
