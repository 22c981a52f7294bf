"""A sample for the product with 8-bit weights."""

import torch

from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 1024, generator=generator).to(torch.float8_e4m3fn) for rows in (528, 2))
    weight_scales, x_scales = (torch.rand(rows, 8, generator=generator) / 4 for rows in (5, 2))
    operands = {"weight": weight, "weight_scales": weight_scales, "x": x, "x_scales": x_scales}
    gate = {"gated": True, "gate_layout": "stacked", "gate_limit": 2.0}
    return {"scaled_gemv": operands | gate | {"out_dtype": torch.float16}}
