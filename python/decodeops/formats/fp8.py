"""FP8: e4m3 values, with a scale for each row or for each block of 128 by 128."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from decodeops._dtypes import FLOATS
from decodeops.formats._checks import check_weight
from decodeops.reference.codes import E4M3_MAX, SCALE_BLOCK

DTYPE = torch.float8_e4m3fn
K_MULTIPLE = 16
SCALE_NAMES = "weight_scale_inv", "weight_scale"  # Both multiply the codes


class Fp8Weight(NamedTuple):
    """Named as `scaled_gemv` names its arguments."""

    weight: Tensor  # float8_e4m3fn [N, K]
    weight_scales: Tensor  # fp32 [N] for rows, or [ceil(N / 128), ceil(K / 128)] for blocks

    @property
    def has_blocks(self) -> bool:
        return self.weight_scales.dim() == self.weight.dim()


def quantize_fp8(weight: Tensor) -> Fp8Weight:
    """Rounds a finite matrix [N, K] to FP8, with a scale for each row. K is a multiple of 16."""
    check_weight("quantize_fp8", weight, {2: "[N, K]"}, K_MULTIPLE)
    weight = weight.detach()
    scales = weight.abs().amax(dim=1).float().clamp(min=2.0**-100) / E4M3_MAX
    return Fp8Weight((weight / scales[:, None]).to(DTYPE), scales)


def count_blocks(outputs: int, inputs: int) -> tuple[int, int]:
    return -(-outputs // SCALE_BLOCK), -(-inputs // SCALE_BLOCK)


def find_scales(tensors: Mapping[str, Tensor], prefix: str) -> str:
    """The name of the scales of the matrix `<prefix>weight`, which are checked. It reads no values."""
    names = [name for name in SCALE_NAMES if prefix + name in tensors]
    if len(names) != 1:
        raise ValueError(f"{prefix}weight must have either weight_scale or weight_scale_inv, got {names}")
    name, (rows, inputs) = prefix + names[0], tensors[f"{prefix}weight"].shape
    scales, (down, across) = tensors[name], count_blocks(rows, inputs)
    if scales.numel() != 1 and scales.shape not in ((rows,), (rows, 1), (down, across), (down, 1, across, 1)):
        raise ValueError(
            f"{name} must be one value, [{rows}, 1] or {[down, across]}, got {list(scales.shape)}"
        )
    if scales.dtype not in (*FLOATS, torch.float8_e8m0fnu, torch.uint8):
        raise ValueError(f"{name} must be a float or E8M0, got {scales.dtype}")
    return names[0]


def with_stored_scales(weight: Tensor, scales: Tensor) -> Fp8Weight:
    """From the scales that `find_scales` has checked. Bytes are E8M0."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    is_by_row = scales.numel() == 1 or scales.shape in ((len(weight),), (len(weight), 1))
    scales = (
        scales.flatten().expand(len(weight)) if is_by_row else scales.reshape(count_blocks(*weight.shape))
    )
    return Fp8Weight(*(each.clone(memory_format=torch.contiguous_format) for each in (weight, scales)))
