"""sgl-kernel's linear attention where it still has one, or else the Triton kernels that SGLang runs instead.

The first of those is also vLLM's. Their files are loaded alone, since importing SGLang would take longer than
timing it.
"""

import functools
import sys
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from types import ModuleType

import sgl_kernel
import torch
from torch import Tensor

from benchmark.cases.lightning import Step, StepInputs
from benchmark.contenders import Call, RefusedError


@functools.cache
def _triton_module(name: str) -> ModuleType:
    package = util.find_spec("sglang")
    if package is None or package.origin is None:
        raise RefusedError("this sgl-kernel has no linear attention, and SGLang is not installed")
    path = Path(package.origin).parent / f"kernels/ops/attention/linear/{name}.py"
    spec = util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cuda_kernel(inputs: StepInputs) -> Call:
    """It has no slots, so it is given the states in the order of the requests."""
    in_order = torch.arange(len(inputs.slots), device=inputs.slots.device)

    def run(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        out = torch.empty_like(v)
        sgl_kernel.lightning_attention_decode(q, k, v, state, inputs.slopes, out, state)
        return out, state, in_order

    return Call(run, (inputs.state[inputs.slots], *(x[:, :, None] for x in inputs[1:4])), "CUDA")


def _minimax(inputs: StepInputs) -> Call:
    decode = _triton_module("lightning_attn").linear_decode_forward_triton

    def run(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return decode(q, k, v, state, inputs.slopes, inputs.slots), state, inputs.slots

    return Call(run, (inputs.state, *(x[:, :, None] for x in inputs[1:4])), "SGLang's Triton, minimax")


def _seg_la(case: Step, inputs: StepInputs) -> Call:
    module = _triton_module("seg_la")
    meta = module.SegLaMeta(case.batch, 1, None, inputs.slots, None, None)

    def run(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return module.seg_la_fwd(q, k, v, state, inputs.slopes, meta, softmax_scale=1.0), state, inputs.slots

    return Call(run, inputs[:4], "SGLang's Triton, seg_la")


def _calls(case: Step, inputs: StepInputs) -> list[Call]:
    if hasattr(sgl_kernel, "lightning_attention_decode"):
        return [_cuda_kernel(inputs)]
    return [_minimax(inputs), _seg_la(case, inputs)] if case.head_size == 128 else []


def default(case: Step, inputs: StepInputs) -> Iterator[Call]:
    if not (calls := _calls(case, inputs)):
        raise RefusedError("SGLang's Triton kernels are written for heads of 128")
    yield from calls
