"""INT4: signed 4-bit codes, with a scale and an optional zero point for each group of inputs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.formats._checks import K_MULTIPLE, check_weight


class Int4Weight(NamedTuple):
    """Named as `gemv_int4` names its arguments, and ordered as `dequantize_int4` orders them."""

    weight: Tensor  # int32 [N, K/8]
    scales: Tensor  # [N, groups]
    zeros: Tensor | None  # int8 [N, groups]
    group_size: int


def pack_int4(codes: Tensor) -> Tensor:
    """Packs integer codes [N, K], from -8 to 7, into int32 words [N, K/8]."""
    if codes.is_floating_point() or codes.dim() == 0 or codes.shape[-1] % 8:
        raise ValueError(
            f"pack_int4: codes must be integers [N, K] with K a multiple of 8, "
            f"got {codes.dtype} {list(codes.shape)}"
        )
    codes = codes.long()
    if ((codes < -8) | (codes > 7)).any():
        raise ValueError(f"pack_int4: codes must be from -8 to 7, got {codes.min()} to {codes.max()}")
    shifts = torch.arange(0, 32, 4, device=codes.device)
    return ((codes.unflatten(-1, (-1, 8)) & 0xF) << shifts).sum(dim=-1).to(torch.int32).contiguous()


def quantize_int4(weight: Tensor, group_size: int | None = 128, symmetric: bool = True) -> Int4Weight:
    """Rounds a finite matrix [N, K] to the nearest INT4 values. The scales take its dtype.

    Args:
        weight: fp16, bf16 or fp32, with K a multiple of 32.
        group_size: A multiple of 32, or None for one group per row. The last group may be short.
        symmetric: Map a group's largest magnitude to 7, with no zero point. Otherwise map its range,
            widened to hold 0, onto all 16 codes.
    """
    check_weight("quantize_int4", weight, {2: "[N, K]"})
    inputs = weight.shape[1]
    group_size = inputs if group_size is None else group_size
    if group_size <= 0 or group_size % K_MULTIPLE:
        raise ValueError(
            f"quantize_int4: group_size must be a positive multiple of {K_MULTIPLE} or None, got {group_size}"
        )

    # Every group's range holds 0, so padding the last one with zeros changes nothing.
    groups = F.pad(weight.detach().float(), (0, -inputs % group_size)).unflatten(1, (-1, group_size))
    low, high = groups.amin(dim=2).clamp(max=0), groups.amax(dim=2).clamp(min=0)
    scales = (torch.maximum(-low, high) / 7 if symmetric else high / 15 - low / 15).to(weight.dtype)
    steps = scales.float().masked_fill(scales == 0, 1)
    codes = (groups / steps[..., None]).round()
    zeros = None
    if not symmetric:
        zeros = (-8 - (low / steps).round()).clamp(-8, 7).to(torch.int8)
        codes += zeros[..., None]
    codes = codes.clamp(-8, 7).flatten(1)[:, :inputs].to(torch.int8)
    return Int4Weight(pack_int4(codes), scales, zeros, group_size)
