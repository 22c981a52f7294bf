"""Humming, with dependent launch and the tiles that its own heuristics choose."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import humming
import torch
from humming.forward import humming_forward
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from benchmark.cases.gemv import (
    FP4_BLOCK,
    Int4,
    Linear,
    LinearInputs,
    Nvfp4,
    W4a8,
    Weights,
    once_per_layer,
    unsigned_int4,
)
from benchmark.cases.scaled import BLOCK, Scaled
from benchmark.contenders import Call, RefusedError

VERSION = humming.__version__

MOST_FP8_ROWS = 16


def _weight_config(case: Linear) -> dict[str, Any]:
    match case:
        case Int4():
            return {"dtype": "uint4", "group_size": case.group_size}
        case Nvfp4():
            scales = {"group_size": FP4_BLOCK, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
            return {"dtype": "float4e2m1", **scales}
        case Scaled(scaling="block"):
            return {"dtype": "float8e4m3", "group_size": BLOCK, "group_size_n": BLOCK}
        case _:
            return {"dtype": "float8e4m3"}


@once_per_layer
def _load_layer(case: Linear, weights: Weights) -> HummingLayer:
    with weights.weight.device:
        layer = HummingLayer(
            shape_n=case.n,
            shape_k=case.k,
            weight_config=_weight_config(case),
            input_config={"dtype": "int8"} if isinstance(case, W4a8) else None,
            torch_dtype=case.dtype,
        )
    codes = unsigned_int4(weights.weight) if isinstance(case, Int4) else weights.weight.view(torch.int32)
    tensors = {"weight": codes, "weight_scale": weights.scales, "weight_scale_2": weights.alpha}
    layer.load_from_tensors({name: tensor for name, tensor in tensors.items() if tensor is not None})
    layer.transform()
    return layer


def default(case: Linear, inputs: LinearInputs) -> Iterator[Call]:
    """FP8 weights meet x in bf16, which saves the other peers' quantiser."""
    if isinstance(case, Scaled) and case.m > MOST_FP8_ROWS:
        raise RefusedError(f"FP8 weights with 16-bit arithmetic are timed up to {MOST_FP8_ROWS} rows")
    layer = _load_layer(case.shared, inputs.weights)
    # For this M only: left to itself, Humming spends minutes compiling a kernel for every range of M.
    tuning = get_heuristics_config(layer.humming_config, shape_m=case.m) | {"use_pdl": True}
    run = partial(
        humming_forward,
        layer.humming_config,
        weight_scale_2=getattr(layer, "weight_scale_2", None),
        input_scale=inputs.x_scales,
        locks=layer.locks,
        tuning_config=json.dumps(tuning),
    )
    yield Call(run, (inputs.x, layer.weight.data, layer.weight_scale.data), "dependent launch")
