"""What PyTorch ships: scaled_dot_product_attention, cuBLAS, its int4 kernel and argmax."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmark.case import Case
from benchmark.cases.attention import Attention, AttentionInputs
from benchmark.cases.gemv import Int4, Int4Inputs, Linear
from benchmark.cases.sampling import Argmax
from benchmark.contenders import Call, RefusedError

VERSION = f"{torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def _head_major(case: Attention, inputs: AttentionInputs) -> tuple[Tensor, Tensor, Tensor]:
    if len(set(case.lengths)) > 1 or case.q_len > 1 or case.is_fp8:
        raise RefusedError("needs equal lengths, one query token and a 16-bit cache")
    k, v = (case.gather(cache, inputs.block_table, case.lengths[0]) for cache in (inputs.k, inputs.v))
    return inputs.q.unsqueeze(2), k.contiguous(), v.contiguous()


def sdpa(case: Attention, inputs: AttentionInputs) -> Iterator[Call]:
    yield Call(partial(F.scaled_dot_product_attention, enable_gqa=True), _head_major(case, inputs))


def cudnn(case: Attention, inputs: AttentionInputs) -> Iterator[Call]:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    yield Call(run, _head_major(case, inputs))


def cublas(case: Linear, inputs: Any) -> Iterator[Call]:
    """Quantized weights are converted to x's dtype beforehand."""
    yield Call(F.linear, (inputs.x, case.matrix(inputs).to(case.dtype)))


def _int4(case: Int4, inputs: Int4Inputs) -> Call:
    if case.has_zeros or case.dtype != torch.bfloat16:
        raise RefusedError("the adapter takes symmetric weights and bf16")
    # The packer wants value + 8, with the even input in the high nibble.
    codes = inputs.weight.view(torch.uint8) ^ 0x88
    weight = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
    scales_and_offsets = torch.stack((inputs.scales.T, torch.zeros_like(inputs.scales.T)), dim=-1)
    return Call(
        lambda x, weight, scales: torch._weight_int4pack_mm(x, weight, case.group_size, scales),
        (inputs.x, weight, scales_and_offsets.contiguous()),
    )


def builtin(case: Case, inputs: Any) -> Iterator[Call]:
    match case:
        case Int4():
            yield _int4(case, inputs)
        case Argmax():
            yield Call(partial(torch.argmax, dim=-1), (inputs,))
        case _:
            raise RefusedError(f"no op for {type(case).__name__}")


def warm_up(cases: Sequence[Case], make_inputs: Callable[[Case], Any]) -> None:
    """cuDNN compiles a kernel for each shape."""
    for case in cases:
        if isinstance(case, Attention):
            for call in cudnn(case, make_inputs(case)):
                call.run(*call.arguments)
