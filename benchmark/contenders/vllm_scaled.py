"""vLLM 0.26's products of 8-bit operands, each after the quantiser that vLLM runs before it."""

import functools
from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import benchmark.contenders.vllm  # noqa: F401  Loads its ops
from benchmark.cases.gemv import LinearInputs
from benchmark.cases.scaled import BLOCK, E4M3, Scaled
from benchmark.contenders import Call
from benchmark.contenders._eight_bit import Quantizer, scaled_call, static_scale

TMA_ROWS = 4  # the columns of DeepGEMM's fp32 scales begin at multiples of 16 bytes


def _column_major_scales(x: Tensor, row_multiple: int) -> Tensor:
    rows, k = x.shape
    stride = -(-rows // row_multiple) * row_multiple
    return x.new_empty_strided((rows, k // BLOCK), (1, stride), dtype=torch.float32)


def _by_group(row_multiple: int, x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=E4M3), _column_major_scales(x, row_multiple)
    most = torch.finfo(E4M3).max
    torch.ops._C.per_token_group_fp8_quant(
        x, codes, scales, BLOCK, 1e-10, -most, most, False, True, row_multiple > 1
    )
    return codes, scales


def _by_row(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=E4M3), x.new_empty((len(x), 1), dtype=torch.float32)
    torch.ops._C.dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
    return codes, scales


def _by_tensor(scale: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(x, dtype=E4M3)
    torch.ops._C.static_scaled_fp8_quant(codes, x, scale.view(1))
    return codes, scale


def _as_quantized(case: Scaled, inputs: LinearInputs, row_multiple: int) -> LinearInputs:
    """With x's scales laid out as the quantiser writes them."""
    if case.has_float_x or case.scaling != "block":
        return inputs
    return inputs._replace(x_scales=_column_major_scales(inputs.x, row_multiple).copy_(inputs.x_scales))


def cutlass(case: Scaled, inputs: LinearInputs) -> Iterator[Call]:
    def multiply(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        out = x.new_empty((case.m, case.n), dtype=case.dtype)
        torch.ops._C.cutlass_scaled_mm(out, x, weight.T, x_scales, weight_scales.T, None)
        return out

    quantizers: dict[str, Quantizer] = {
        "block": partial(_by_group, 1),
        "row": _by_row,
        "tensor": partial(_by_tensor, static_scale(inputs.weights.scales)),
    }
    yield scaled_call(case, _as_quantized(case, inputs, 1), multiply, quantizers[case.scaling])


@functools.cache
def deep_gemm_module() -> ModuleType:
    from vllm.third_party import deep_gemm  # Only this contender needs the package

    deep_gemm.set_pdl(True)
    return deep_gemm


def deepgemm(case: Scaled, inputs: LinearInputs) -> Iterator[Call]:
    gemm = deep_gemm_module().fp8_gemm_nt

    def multiply(weight: Tensor, weight_scales: Tensor, x: Tensor, x_scales: Tensor) -> Tensor:
        out = x.new_empty((case.m, case.n), dtype=case.dtype)
        gemm((x, x_scales), (weight, weight_scales), out, disable_ue8m0_cast=True)
        return out

    inputs = _as_quantized(case, inputs, TMA_ROWS)
    yield scaled_call(case, inputs, multiply, partial(_by_group, TMA_ROWS), "dependent launch")
