"""NVFP4: e2m1 values, with an e4m3 scale for each 16 inputs and an fp32 scale for the matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.formats._checks import check_weight
from decodeops.ops.quantize import quantize_fp4
from decodeops.reference.codes import E2M1_MAX, E4M3_MAX

_TILE_ROWS, _TILE_BLOCKS = 128, 4  # Of swizzled scales


class Nvfp4Weight(NamedTuple):
    """Named as `fp4_gemv` and `dequantize_fp4` name their arguments."""

    weight: Tensor  # uint8 [N, K/2] or [L, N, K/2]
    weight_scales: Tensor  # float8_e4m3fn [N, K/16] or [L, N, K/16]
    alpha: Tensor  # fp32 [1] or [L, 1]; or [N] or [L, N], one for each row


def quantize_nvfp4(weight: Tensor) -> Nvfp4Weight:
    """Rounds a finite matrix [N, K], or each of a batch [L, N, K], to NVFP4. K is a multiple of 32."""
    check_weight("quantize_nvfp4", weight, {2: "[N, K]", 3: "[L, N, K]"})
    if weight.dim() == 3:
        return Nvfp4Weight(*map(torch.stack, zip(*map(quantize_nvfp4, weight), strict=True)))
    weight = weight.detach()
    # The largest value of the matrix gets the largest code and the largest block scale.
    alpha = weight.abs().amax().float().reshape(1) / (E2M1_MAX * E4M3_MAX)
    alpha = alpha.clamp(min=torch.finfo(torch.float32).tiny)
    return Nvfp4Weight(*quantize_fp4(weight, alpha.reciprocal()), alpha)


def quantize_nvfp4_together(weights: Sequence[Tensor]) -> list[Nvfp4Weight]:
    """Rounds matrices of one K under one alpha, as engines need of those that they fuse."""
    codes, scales, alpha = quantize_nvfp4(torch.cat([*weights]))
    alpha = alpha.reciprocal().reciprocal()  # Which comes back from a file that holds its reciprocal
    rows = [len(weight) for weight in weights]
    parts = zip(codes.split(rows), scales.split(rows), strict=True)
    return [Nvfp4Weight(own_codes.clone(), own_scales.clone(), alpha) for own_codes, own_scales in parts]


def swizzle_scales(scales: Tensor) -> Tensor:
    """Puts block scales [..., rows, blocks] in the order that cuBLAS and `torch._scaled_mm` read.

    The result is padded with zeros to multiples of 128 rows and 4 blocks. Only its order in memory has a
    meaning, not its rows and columns.
    """
    _check_scales("swizzle_scales", scales, least_rank=2)
    *outer, rows, blocks = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -blocks % _TILE_BLOCKS, 0, -rows % _TILE_ROWS))
    down, across = padded.shape[-2] // _TILE_ROWS, padded.shape[-1] // _TILE_BLOCKS
    tiles = padded.reshape(*outer, down, _TILE_ROWS // 32, 32, across, _TILE_BLOCKS)
    return tiles.transpose(-4, -2).reshape(padded.shape).view(scales.dtype)


def unswizzle_scales(swizzled: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The row-major scales of `shape`, [..., rows, blocks], that `swizzled` holds. It may have any shape."""
    _check_scales("unswizzle_scales", swizzled, least_rank=1)
    if len(shape) < 2:
        raise ValueError(f"unswizzle_scales: shape must be [..., rows, blocks], got {list(shape)}")
    *outer, rows, blocks = shape
    down, across = -(-rows // _TILE_ROWS), -(-blocks // _TILE_BLOCKS)
    padded_shape = torch.Size([*outer, down * _TILE_ROWS, across * _TILE_BLOCKS])
    if swizzled.numel() != padded_shape.numel():
        raise ValueError(
            f"unswizzle_scales: swizzled must be as large as {list(padded_shape)}, got {list(swizzled.shape)}"
        )
    tiles = swizzled.view(torch.uint8).reshape(*outer, down, across, 32, _TILE_ROWS // 32, _TILE_BLOCKS)
    return (
        tiles.transpose(-4, -2).reshape(padded_shape)[..., :rows, :blocks].contiguous().view(swizzled.dtype)
    )


def _check_scales(caller: str, scales: Tensor, least_rank: int) -> None:
    if scales.element_size() != 1 or scales.dim() < least_rank:
        raise ValueError(
            f"{caller}: scales must be 8-bit, with {least_rank} or more dimensions, "
            f"got {scales.dtype} {list(scales.shape)}"
        )
