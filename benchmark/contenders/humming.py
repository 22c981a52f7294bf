"""Humming, with the tiles that its own heuristics choose, with and without dependent launch."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import humming
import torch
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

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


def _tunings(layer: HummingLayer, rows: int) -> dict[str, str]:
    """For this M only: left to itself, Humming spends minutes compiling a kernel for every range of M."""
    tuning = get_heuristics_config(layer.humming_config, shape_m=rows)
    return {"default": json.dumps(tuning), "dependent launch": json.dumps(tuning | {"use_pdl": True})}


def linear(case: Int4 | Nvfp4, inputs: Any) -> Iterator[Call]:
    layer = _load_layer(case, inputs)
    global_scale = getattr(layer, "weight_scale_2", None)
    forward = partial(humming_forward, layer.humming_config, weight_scale_2=global_scale, locks=layer.locks)
    arguments = (inputs.x, layer.weight.data, layer.weight_scale.data)
    for setting, tuning in _tunings(layer, case.m).items():
        yield Call(partial(forward, tuning_config=tuning), arguments, setting)


def warm_up(cases: Sequence[Case], make_inputs: Callable[[Case], Any]) -> None:
    with ThreadPoolExecutor() as pool:
        builds = []
        for case in cases:
            if isinstance(case, Int4 | Nvfp4):
                layer = _load_layer(case, make_inputs(case))
                build = partial(HummingKernel.prepare_kernels, layer.humming_config.to_str(), None)
                builds += [pool.submit(build, tuning) for tuning in _tunings(layer, case.m).values()]
        for future in builds:
            future.result()
