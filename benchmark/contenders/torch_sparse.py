"""Dense causal attention over the same prompt, by cuDNN and by torch's FlashAttention."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmark.case import Case
from benchmark.cases.sparse import Dense, SparseInputs
from benchmark.contenders import Call


def _dense(backend: SDPBackend, case: Case, inputs: SparseInputs) -> Iterator[Call]:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Dense:
        with sdpa_kernel(backend):
            return Dense(
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            )

    yield Call(run, [tensor.transpose(1, 2).contiguous() for tensor in inputs[:3]])


cudnn = partial(_dense, SDPBackend.CUDNN_ATTENTION)
sdpa = partial(_dense, SDPBackend.FLASH_ATTENTION)


def warm_up(cases: Sequence[Case], make_inputs: Callable[[Case], Any]) -> None:
    """cuDNN compiles a kernel for each shape."""
    for case in cases:
        for call in cudnn(case, make_inputs(case)):
            call.run(*call.arguments)
