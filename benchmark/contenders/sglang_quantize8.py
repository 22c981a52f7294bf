"""sgl-kernel 0.4.5's quantisers. The per-tensor one has left it: SGLang 0.5.17 compiles that on first use."""

from collections.abc import Callable, Iterator
from functools import partial

import sgl_kernel
import torch
from sglang.kernels.ops.quantization.per_tensor_quant_fp8 import per_tensor_quant_fp8
from torch import Tensor

from benchmark.cases.quantize8 import GROUP, ROUNDING_TOLERANCE, STATIC_SCALE, K, QuantizeBytes
from benchmark.contenders import Call


def default(case: QuantizeBytes, x: Tensor) -> Iterator[Call]:
    def call(op: Callable[..., None], make_scales: Callable[[], Tensor], setting: str = "") -> Call:
        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            results = torch.empty_like(x, dtype=case.code), make_scales()
            op(x, *results)
            return results

        return Call(run, (x,), setting, ROUNDING_TOLERANCE)

    empty = partial(x.new_empty, dtype=torch.float32)
    match case.scaling:
        case "token":
            yield call(sgl_kernel.sgl_per_token_quant_fp8, partial(empty, (case.rows, 1)))
        case "group":
            limits = torch.iinfo(case.code) if case.code == torch.int8 else torch.finfo(case.code)
            options = {"group_size": GROUP, "eps": 1e-10, "fp8_min": limits.min, "fp8_max": limits.max}
            for version in (1, 2):
                op = partial(sgl_kernel.sgl_per_token_group_quant_8bit, **options, enable_v2=version == 2)
                yield call(op, partial(empty, (case.rows, K // GROUP)), f"v{version}")
        case "tensor":  # its atomic maximum must start from zero
            yield call(per_tensor_quant_fp8, lambda: empty(1).zero_())
        case "static":
            scale = empty(1).fill_(STATIC_SCALE)
            yield call(partial(per_tensor_quant_fp8, is_static=True), lambda: scale)
