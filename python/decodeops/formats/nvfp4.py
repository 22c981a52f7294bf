"""NVFP4: e2m1 values, with an e4m3 scale for each 16 inputs and an fp32 scale for the matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from decodeops.formats._checks import check_weight
from decodeops.reference.gemv import E2M1_MAGNITUDES, NVFP4_BLOCK

E2M1_MAX = E2M1_MAGNITUDES[-1]
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


class Nvfp4Weight(NamedTuple):
    """Named as `fp4_gemv` names its arguments, and ordered as `dequantize_nvfp4` orders them."""

    weight: Tensor  # uint8 [N, K/2] or [L, N, K/2]
    weight_scales: Tensor  # float8_e4m3fn [N, K/16] or [L, N, K/16]
    alpha: Tensor  # fp32 [1] or [L, 1]


def pack_fp4(values: Tensor) -> Tensor:
    """Rounds values [..., K] to e2m1, ties to even and saturating at 6, and packs them: uint8 [..., K/2]."""
    if not values.is_floating_point() or values.dim() == 0 or values.shape[-1] % 2:
        raise ValueError(
            f"pack_fp4: values must be floats [..., K] with K even, got {values.dtype} {list(values.shape)}"
        )
    if values.isnan().any():
        raise ValueError("pack_fp4: values must be numbers, got NaN")
    magnitudes = values.new_tensor(E2M1_MAGNITUDES)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    sizes = values.abs().contiguous()
    ties_down, ties_up = torch.bucketize(sizes, midpoints), torch.bucketize(sizes, midpoints, right=True)
    codes = torch.where(ties_down % 2 == 0, ties_down, ties_up) + 8 * values.signbit()
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8).contiguous()


def quantize_nvfp4(weight: Tensor) -> Nvfp4Weight:
    """Rounds a finite matrix [N, K], or each of a batch [L, N, K], to NVFP4. K is a multiple of 32.

    It serves for activations too: pass the first two fields as `x` and `x_scales`, and multiply the alphas.
    """
    check_weight("quantize_nvfp4", weight, {2: "[N, K]", 3: "[L, N, K]"})
    blocks = weight.detach().float().contiguous().unflatten(-1, (-1, NVFP4_BLOCK))
    block_max = blocks.abs().amax(dim=-1)
    # The largest value of the matrix gets the largest code and the largest block scale.
    alpha = block_max.amax(dim=(-2, -1), keepdim=True) / (E2M1_MAX * E4M3_MAX)
    alpha = alpha.clamp(min=torch.finfo(torch.float32).tiny)
    scales = (block_max / alpha / E2M1_MAX).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    steps = scales.float().masked_fill(scales.float() == 0, 1)
    values = blocks / alpha[..., None] / steps[..., None]
    return Nvfp4Weight(pack_fp4(values.flatten(-2)), scales, alpha.squeeze(-1))
