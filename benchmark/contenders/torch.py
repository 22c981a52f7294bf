"""What PyTorch ships: scaled_dot_product_attention and argmax."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmark.cases.attention import Attention, AttentionInputs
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


def builtin(case: Argmax, inputs: Tensor) -> Iterator[Call]:
    yield Call(partial(torch.argmax, dim=-1), (inputs,))
