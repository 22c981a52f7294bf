"""Sweeps of the products with weights, and of the conversions around them."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from benchmark.sweep.inputs import FP8, bits, ceil_div, filled, normal, scales, shuffled
from benchmark.sweep.plan import Arguments, Option, Problem, Sweep, cast, counts, given, near

N, K = 14336, 4096
Weights = Callable[[int, int], Arguments]


def _bf16(n: int, k: int) -> Arguments:
    return {"weight": normal(n, k)}


def _int4(n: int, k: int) -> Arguments:
    groups = scales(n, ceil_div(k, 128), dtype=torch.bfloat16)
    return {"weight": bits(n, k // 8), "scales": groups, "group_size": 128}


def _nvfp4(n: int, k: int) -> Arguments:
    return {"weight": bits(n, k // 2, dtype=torch.uint8), "weight_scales": scales(n, k // 16, dtype=FP8)}


def _mxfp4(n: int, k: int) -> Arguments:
    return _nvfp4(n, k) | {"weight_scales": scales(n, k // 32, dtype=torch.float8_e8m0fnu)}


def _fp8_blocks(n: int, k: int) -> Arguments:
    return {"weight": normal(n, k, dtype=FP8), "weight_scales": scales(ceil_div(n, 128), ceil_div(k, 128))}


def _fp8_rows(n: int, k: int) -> Arguments:
    return {"weight": normal(n, k, dtype=FP8), "weight_scales": scales(n)}


def _product(weights: Weights, rows: int, n: int = N, k: int = K) -> Problem:
    return Problem(weights(n, k) | {"x": normal(rows, k)}, 2 * rows * n * k)


def _fp8_product(rows: int, n: int = N, k: int = K) -> Problem:
    x = {"x": normal(rows, k, dtype=FP8), "x_scales": scales(rows)}
    return Problem(_fp8_rows(n, k) | x, 2 * rows * n * k, eight_bit=True)


def _quantizing_product(rows: int, n: int = N, k: int = K) -> Problem:
    arguments = _fp8_blocks(n, k) | {"x": normal(rows, k), "quantize_x": "group"}
    return Problem(arguments, 2 * rows * n * k, eight_bit=True)


def _experts(weights: Weights, tokens: int, experts: int = 32, n: int = 1536, k: int = 2048) -> Problem:
    """The tokens take the experts in turn, so the load is even."""
    top_k = 4
    stacked = {
        "weight_scales" if name == "scales" else name: torch.stack([x] * experts) if torch.is_tensor(x) else x
        for name, x in weights(n, k).items()
    }
    ids = (torch.arange(tokens * top_k) % experts).view(tokens, top_k)
    bytes_read = stacked["weight"][0].nbytes * min(experts, ids.numel())
    arguments = stacked | {"x": normal(tokens, k), "expert_ids": ids}
    return Problem(arguments, 2 * ids.numel() * n * k, bytes_read=bytes_read)


def _matrix(weights: Weights, n: int, k: int = K) -> Problem:
    return Problem(weights(n, k))


def _activations(rows: int, k: int = K) -> Problem:
    return Problem({"x": normal(rows, k)})


_ACTIVATIONS: dict[str, Option] = {
    "gated": given(gated=True),
    "interleaved, clamped gates": given(
        gated=True, gate_layout="interleaved", activation="swiglu_oai", gate_limit=7.0
    ),
    "stacked GELU gates": given(gated=True, gate_layout="stacked", activation="gelu"),
    "ReLU^2, no gate": given(activation="relu2"),
}
_FUSIONS: dict[str, Option] = _ACTIVATIONS | {
    "bias": lambda _: {"bias": normal(N)},
    "fp32 result": given(out_dtype=torch.float32),
    "residual": lambda plain: {"residual": normal(len(plain["x"]), N)},
    "batch_invariant": given(batch_invariant=True),
}
_FLOAT_X = _FUSIONS | {"norm_weight": lambda _: {"norm_weight": normal(K)}}
_INT4: dict[str, Option] = {
    "zeros": lambda plain: {"zeros": normal(*plain["scales"].shape, dtype=torch.int8)},
    "groups of 32": lambda plain: {"scales": plain["scales"].repeat(1, 4), "group_size": 32},
    "x_perm": lambda _: {"x_perm": shuffled(K)},
}
_FP16: dict[str, Option] = {"fp16 x": cast(torch.float16, "x")}
_INT8_X: dict[str, Option] = {
    "int8 x": lambda plain: {"x": plain["x"].to(torch.int8), "x_scales": scales(len(plain["x"]))}
}
_FP4_X: dict[str, Option] = {
    "FP4 x": lambda plain: dict(zip(("x", "x_scales"), _nvfp4(len(plain["x"]), K).values(), strict=True))
}
_FP8_X: dict[str, Option] = {
    "FP8 x": lambda plain: {"x": plain["x"].to(FP8), "x_scales": scales(len(plain["x"]), K // 128)}
}
_FP8_WEIGHTS: dict[str, Option] = {
    "bf16 scales": cast(torch.bfloat16, "weight_scales"),
    "E8M0 scales": cast(torch.float8_e8m0fnu, "weight_scales"),
    **{f"quantize_x by {scheme}": given(quantize_x=scheme) for scheme in ("row", "group", "group_e8m0")},
    "quantize_x by tensor": lambda _: {"quantize_x": "tensor", "x_scales": filled(0.1)},
}
_X_GATE: dict[str, Option] = {"x_gate": lambda plain: {"x": plain["x"].repeat(1, 2), "x_gate": "silu"}}
_EXPERTS: dict[str, Option] = _ACTIVATIONS | {
    "bias": lambda plain: {"bias": normal(*plain["weight"].shape[:2])},
    "norm_weight": lambda plain: {"norm_weight": normal(plain["x"].shape[-1])},
    "routing_weights": lambda plain: {"routing_weights": scales(*plain["expert_ids"].shape)},
    "batch_invariant": given(batch_invariant=True),
}
_QUANTIZERS: dict[str, Option] = {
    "groups of 128": given(group_size=128),
    "per_tensor": given(per_tensor=True),
    "a given scale": lambda _: {"scale": filled(0.1)},
}


def _linear(
    op: str, make: Callable[..., Problem], k_step: int, options: Mapping[str, Option], variant: str = ""
) -> Sweep:
    axes = {"rows": counts(512), "n": near(4096, 32000), "k": near(4096, 8192, step=k_step)}
    return Sweep(op, make, axes, (1, 64), options, variant)


def _routed(variant: str, weights: Weights, k_step: int, options: Mapping[str, Option]) -> Sweep:
    axes = {"tokens": counts(512), "experts": counts(68, 32), "n": near(1536), "k": near(2048, step=k_step)}
    return Sweep("moe_gemv", partial(_experts, weights), axes, (16,), options, variant)


def _dequantizer(op: str, weights: Weights, options: Mapping[str, Option]) -> Sweep:
    return Sweep(op, partial(_matrix, weights), {"n": near(N), "k": near(K, step=32)}, (N,), options)


def _quantizer(op: str, k_step: int, options: Mapping[str, Option]) -> Sweep:
    axes = {"rows": counts(272, 16), "k": near(4096, 16384, step=k_step)}
    return Sweep(op, _activations, axes, (64,), options, from_l2=True)


SWEEPS = [
    _linear("gemv", partial(_product, _bf16), 8, _FLOAT_X),
    _linear("gemv_int4", partial(_product, _int4), 32, _FLOAT_X | _INT4 | _FP16 | _INT8_X),
    _linear("fp4_gemv", partial(_product, _nvfp4), 32, _FLOAT_X | _FP16 | _FP4_X),
    _linear(
        "scaled_gemv",
        partial(_product, _fp8_blocks),
        16,
        _FLOAT_X | _FP8_X | _FP8_WEIGHTS | _X_GATE,
        "block scales, bf16 x",
    ),
    _linear("scaled_gemv", _fp8_product, 16, _FUSIONS, "scales by row, FP8 x"),
    _linear("scaled_gemv", _quantizing_product, 16, _FLOAT_X | _X_GATE, "block scales, quantize_x"),
    _routed("FP8", _fp8_blocks, 16, _EXPERTS | _FP8_WEIGHTS),
    _routed("INT4", _int4, 32, _EXPERTS),
    _routed("MXFP4", _mxfp4, 32, _EXPERTS | _FP16),
    _dequantizer("dequantize_int4", _int4, _INT4),
    _dequantizer("dequantize_fp4", _nvfp4, {"alpha": lambda _: {"alpha": scales(N)}}),
    _quantizer("quantize_fp4", 32, {"global_scale": lambda _: {"global_scale": filled(500.0)}}),
    _quantizer("quantize_fp8", 8, _QUANTIZERS),
    _quantizer("quantize_int8", 8, _QUANTIZERS),
]
