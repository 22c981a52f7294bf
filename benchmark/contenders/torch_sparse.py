"""Dense causal attention over the same prompt, by cuDNN and by torch's FlashAttention."""

from collections.abc import Iterator
from functools import partial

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
