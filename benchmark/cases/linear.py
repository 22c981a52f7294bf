"""The linear layers of a transformer block: its four matrices in turn, so that no call follows its like."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from benchmark.case import Case, Suite, count
from benchmark.cases.gemv import Int4, Linear, Nvfp4, Unquantized, W4a8
from benchmark.cases.scaled import Scaled

# N x K of q, k and v together, the output projection, gate and up together, and down.
MODELS = {
    "Llama-3.1-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "Gemma-3-27B": ((8192, 5376), (5376, 4096), (43008, 5376), (5376, 21504)),
    "Llama-70B/8": ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)),
}
ROWS = (1, 4, 16, 32, 64, 128, 256, 2048)


@dataclass(frozen=True, kw_only=True)
class Layer(Case):
    matrices: tuple[Linear, ...]

    @property
    def parts(self) -> Sequence[Linear]:
        return self.matrices

    @property
    def bytes_moved(self) -> int:
        return sum(matrix.bytes_moved for matrix in self.matrices)

    @property
    def flops(self) -> int:
        return sum(matrix.flops for matrix in self.matrices)

    @property
    def is_eight_bit(self) -> bool:
        return self.matrices[0].is_eight_bit

    def make_inputs(self, generator: torch.Generator) -> NoReturn:
        raise TypeError("each of a layer's parts has inputs of its own")

    def reference(self, inputs: Tensor) -> NoReturn:
        raise TypeError("each of a layer's parts has a result of its own")


def _layers(kind: Callable[..., Linear], rows: Sequence[int] = ROWS) -> list[Layer]:
    """A model's cases stand together, since they share its weights."""
    return [
        Layer(
            name=f"{model}, {count(m, 'row')}",
            column=count(m, "row"),
            matrices=tuple(kind(n=n, k=k, m=m) for n, k in shapes),
        )
        for model, shapes in MODELS.items()
        for m in rows
    ]


def _suite(name: str, title: str, kind: Callable[..., Linear], *peers: str, headline: bool = False) -> Suite:
    return Suite(name, title, _layers(kind), ("decodeops", *peers), headline)


def _variant(
    plain: str, name: str, title: str, kind: Callable[..., Linear], rows: Sequence[int] = ROWS
) -> Suite:
    return Suite(f"{plain}-{name}", title, _layers(kind, rows), ("decodeops",), variant_of=plain)


_by_block, _by_tensor = partial(Scaled, scaling="block"), partial(Scaled, scaling="tensor")
_by_block_from_bf16 = partial(_by_block, has_float_x=True)

SUITES = [
    _suite("int4", "INT4", Int4, "humming", "machete", "marlin", "torch", headline=True),
    _suite("nvfp4", "NVFP4", Nvfp4, "humming", "marlin", headline=True),
    _suite(
        "fp8-block",
        "FP8 by block, bf16 x",
        _by_block_from_bf16,
        "deepgemm",
        "cutlass",
        "humming",
        headline=True,
    ),
    _suite("fp8-block-fp8-x", "FP8 by block, FP8 x", _by_block, "deepgemm", "cutlass", "cublas"),
    _suite(
        "fp8-row",
        "FP8 by row, bf16 x",
        partial(Scaled, has_float_x=True),
        *("cutlass", "sgl-kernel", "cublas", "humming"),
        headline=True,
    ),
    _suite("fp8-row-fp8-x", "FP8 by row, FP8 x", Scaled, "cutlass", "sgl-kernel", "cublas"),
    _suite("fp8-tensor", "FP8 by tensor, bf16 x", partial(_by_tensor, has_float_x=True), "cutlass", "cublas"),
    _suite("fp8-tensor-fp8-x", "FP8 by tensor, FP8 x", _by_tensor, "cutlass", "cublas"),
    _suite(
        "int8", "INT8 by row, INT8 x", partial(Scaled, operands=torch.int8), "cutlass", "sgl-kernel", "cublas"
    ),
    _suite("w4a8", "INT4, INT8 x", W4a8, "humming", "marlin", "sgl-kernel"),
    _suite("bf16", "bf16", Unquantized, "cublas", headline=True),
    _variant("int4", "zeros", "INT4, zero points", partial(Int4, has_zeros=True)),
    _variant("int4", "x-perm", "INT4, `x_perm`", partial(Int4, has_x_perm=True)),
    _variant("int4", "invariant", "INT4, `batch_invariant`", partial(Int4, batch_invariant=True)),
    _variant("int4", "group32", "INT4, groups of 32", partial(Int4, group_size=32), (1, 16)),
    _variant("int4", "fp16", "INT4, fp16 x", partial(Int4, dtype=torch.float16), (1, 16)),
    _variant("int4", "fp32", "INT4, fp32 x", partial(Int4, dtype=torch.float32), (1,)),
    _variant(
        "fp8-block",
        "invariant",
        "FP8 by block, bf16 x, `batch_invariant`",
        partial(_by_block_from_bf16, batch_invariant=True),
    ),
]
