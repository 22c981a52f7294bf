"""bf16 activations to FP8 and INT8. Decode sizes come from L2, as the kernel before has left them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal

K, GROUP = 7168, 128
DECODE_ROWS, PREFILL_ROWS = (1, 16, 64), 4096
STATIC_SCALE = 1 / 64
ROUNDING_TOLERANCE = 0.03  # rounding normal values to e4m3 costs 0.027

Scaling = Literal["token", "group", "tensor", "static"]


@dataclass(frozen=True, kw_only=True)
class QuantizeBytes(Case):
    rows: int
    scaling: Scaling
    code: torch.dtype

    @property
    def bytes_moved(self) -> int:
        return 3 * self.rows * K

    def make_inputs(self, generator: torch.Generator) -> Tensor:
        return normal(generator, self.rows, K, dtype=torch.bfloat16)

    def reference(self, inputs: Tensor) -> Tensor:
        return inputs.float()

    def error(self, result: tuple[Tensor, Tensor], expected: Tensor) -> float:
        codes, scales = result
        return super().error(codes.float().view(scales.numel(), -1) * scales.view(-1, 1), expected)


def _suite(format_name: str, code: torch.dtype, scaling: Scaling, scales: str) -> Suite:
    cases = [
        QuantizeBytes(name=f"{rows}x{K}", rows=rows, scaling=scaling, code=code, from_l2=rows in DECODE_ROWS)
        for rows in (*DECODE_ROWS, PREFILL_ROWS)
    ]
    title = f"quantize_{format_name}, {scales}"
    return Suite(f"quantize-{format_name}-{scaling}", title, cases, ("decodeops", "sgl-kernel"))


SUITES = [
    _suite("fp8", torch.float8_e4m3fn, "token", "a scale for each token"),
    _suite("fp8", torch.float8_e4m3fn, "group", f"groups of {GROUP}"),
    _suite("fp8", torch.float8_e4m3fn, "tensor", "one scale, found from the tensor"),
    _suite("fp8", torch.float8_e4m3fn, "static", "one given scale"),
    _suite("int8", torch.int8, "group", f"groups of {GROUP}"),
]
