"""vLLM 0.26's products of 4-bit weights: Marlin and Machete."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.cases.gemv import Int4, Linear, LinearInputs, W4a8, Weights, once_per_layer, unsigned_int4
from benchmark.contenders import Call
from benchmark.contenders.vllm import SCALAR_TYPES

ATOMIC_ADD_BELOW_N = 2048  # where the engine uses them, if it is allowed to
INT8_SCALE_STEPS = 4096


class MarlinWeights(NamedTuple):
    type_id: int
    weight: Tensor
    scales: Tensor
    global_scale: Any = None


def _transpose_tiles(scales: Tensor, side: int) -> Tensor:
    return scales.reshape(-1, side, side).mT.reshape(scales.shape)


def _repack(codes: Tensor, int8_x: bool = False) -> Tensor:
    if codes.dim() > 2:
        return torch.stack([_repack(expert) for expert in codes])
    n, words = codes.shape
    return torch.ops._C.gptq_marlin_repack(codes.T.contiguous(), codes.new_empty(0), 8 * words, n, 4, int8_x)


@once_per_layer
def marlin_weights(weights: Weights, int8_x: bool = False) -> MarlinWeights:
    """Of a matrix or a stack of them, for a bf16 result."""
    by_group = weights.scales.mT
    if weights.alpha is not None:
        # NVFP4's scales are read times 128, unsigned, with five exponent bits. The kernel leaves to the
        # global scale both that 128 and the change of exponent bias from FP4's.
        halves = _transpose_tiles(_transpose_tiles(by_group.half(), 8), 2) * 128
        scales = (halves.view(torch.int16) >> 7).to(torch.uint8).view(torch.float8_e4m3fn)
        global_scale = weights.alpha / torch.finfo(torch.bfloat16).smallest_normal / 128
        weight = _repack(weights.weight.view(torch.int32))
        return MarlinWeights(SCALAR_TYPES.float4_e2m1f.id, weight, scales, global_scale)
    weight = _repack(unsigned_int4(weights.weight), int8_x)
    if not int8_x:
        return MarlinWeights(SCALAR_TYPES.uint4b8.id, weight, _transpose_tiles(by_group, 8))
    # Scales are whole steps of one size, which goes into the scales of x.
    step = by_group.max().float() / INT8_SCALE_STEPS
    steps = (by_group.float() / step).round().short().reshape(-1, 4, 4, 2).transpose(1, 2)
    scales = steps.reshape(by_group.shape).view(by_group.dtype)
    return MarlinWeights(SCALAR_TYPES.uint4b8.id, weight, scales, step)


def marlin_workspace(device: torch.device, blocks: int = 1) -> Tensor:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return torch.zeros(blocks * multiprocessors, dtype=torch.int32, device=device)


def marlin(case: Linear, inputs: LinearInputs) -> Iterator[Call]:
    int8_x = isinstance(case, W4a8)
    packed = marlin_weights(inputs.weights, int8_x)
    gemm = partial(
        torch.ops._C.marlin_gemm,
        a_scales=inputs.x_scales * packed.global_scale if int8_x else None,
        global_scale=None if int8_x else packed.global_scale,
        workspace=marlin_workspace(inputs.x.device),
        b_type_id=packed.type_id,
        size_m=case.m,
        size_n=case.n,
        size_k=case.k,
        is_k_full=True,
        is_zp_float=False,
        **dict.fromkeys(("b_zeros_or_none", "g_idx_or_none", "perm_or_none")),
    )

    def run(x: Tensor, weight: Tensor, scales: Tensor, in_fp32: bool) -> Tensor:
        atomic = not in_fp32 and case.n < ATOMIC_ADD_BELOW_N
        return gemm(x, None, weight, None, scales, use_fp32_reduce=in_fp32, use_atomic_add=atomic)

    for in_fp32, setting in (True, "fp32 reduction"), (False, "16-bit reduction"):
        yield Call(partial(run, in_fp32=in_fp32), (inputs.x, packed.weight, packed.scales), setting)


@once_per_layer
def _machete_weights(weights: Weights) -> tuple[Tensor, Tensor]:
    dtype = weights.scales.dtype
    weight = torch.ops._C.machete_prepack_B(
        unsigned_int4(weights.weight).T, dtype, SCALAR_TYPES.uint4b8.id, dtype
    )
    return weight, weights.scales.T.contiguous()


def machete(case: Int4, inputs: LinearInputs) -> Iterator[Call]:
    def run(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        type_id = SCALAR_TYPES.uint4b8.id
        return torch.ops._C.machete_mm(
            x, weight, type_id, None, scales, None, case.group_size, None, None, None
        )

    yield Call(run, (inputs.x, *_machete_weights(inputs.weights)))
