"""Humming, with the tuning that its own heuristics choose."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import humming
import torch
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from benchmark.case import Case
from benchmark.cases.gemv import FP4_BLOCK, Int4, Nvfp4
from benchmark.contenders import Call, RefusedError

VERSION = humming.__version__


def _load_layer(case: Int4 | Nvfp4, inputs: Any) -> HummingLayer:
    config: dict[str, Any]
    if isinstance(case, Nvfp4):
        config = {
            "dtype": "float4e2m1",
            "group_size": FP4_BLOCK,
            "scale_dtype": "float8e4m3",
            "scale_2_type": "tensor",
        }
        tensors = {"weight": inputs.weight.view(torch.int32), "weight_scale_2": inputs.alpha}
    elif not case.has_zeros:
        config = {"dtype": "uint4", "group_size": case.group_size}
        tensors = {"weight": (inputs.weight.view(torch.uint8) ^ 0x88).view(torch.int32)}
    else:
        raise RefusedError("the adapter takes symmetric weights")
    with inputs.x.device:
        layer = HummingLayer(shape_n=case.n, shape_k=case.k, weight_config=config, torch_dtype=case.dtype)
    layer.load_from_tensors(tensors | {"weight_scale": inputs.scales})
    layer.transform()
    return layer


def _tuning(layer: HummingLayer, rows: int) -> str:
    """Left to itself, Humming would compile a kernel for every range of M, which takes minutes."""
    return json.dumps(get_heuristics_config(layer.humming_config, shape_m=rows) | {"use_pdl": True})


def linear(case: Int4 | Nvfp4, inputs: Any) -> Iterator[Call]:
    layer = _load_layer(case, inputs)
    options = {
        "weight_scale_2": getattr(layer, "weight_scale_2", None),
        "locks": layer.locks,
        "tuning_config": _tuning(layer, case.m),
    }

    def run(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return humming_forward(layer.humming_config, x, weight, scales, **options)

    yield Call(run, (inputs.x, layer.weight.data, layer.weight_scale.data))


def warm_up(cases: Sequence[Case], make_inputs: Callable[[Case], Any]) -> None:
    with ThreadPoolExecutor() as pool:
        builds = []
        for case in cases:
            if isinstance(case, Int4 | Nvfp4):
                layer = _load_layer(case, make_inputs(case))
                configs = layer.humming_config.to_str(), None, _tuning(layer, case.m)
                builds.append(pool.submit(HummingKernel.prepare_kernels, *configs))
        for build in builds:
            build.result()
