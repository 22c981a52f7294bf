"""What the bits of 4-bit codes mean."""

from typing import Literal

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = E2M1_MAGNITUDES[-1]
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max
NVFP4_BLOCK = 16  # Inputs that share one scale
MXFP4_BLOCK = 32
SCALE_BLOCK = 128  # The inputs, and the weight rows, that share a block scale of 8-bit values
Quantization = Literal["tensor", "row", "group", "group_e8m0"]  # What shares a scale in a quantised x


def split_nibbles(packed: Tensor) -> Tensor:
    """The nibbles of each row as uint8, lowest first."""
    pairs = packed.unsqueeze(-1).view(torch.uint8).flatten(-2)
    return torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """Bytes [..., K/2] from the low four bits of integers [..., K]."""
    nibbles = nibbles.to(torch.uint8) & 0xF
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack_int4(weight: Tensor) -> Tensor:
    """The int8 codes [N, K] in int32 words [N, K/8]: two's complement nibbles, lowest first."""
    if weight.dtype != torch.int32:
        raise ValueError(f"unpack_int4: weight must be int32, got {weight.dtype}")
    return (split_nibbles(weight).view(torch.int8) ^ 8) - 8


def pack_int4(codes: Tensor) -> Tensor:
    """Packs integer codes [N, K], from -8 to 7, into int32 words [N, K/8]."""
    if codes.is_floating_point() or codes.dim() == 0 or codes.shape[-1] % 8:
        raise ValueError(
            f"pack_int4: codes must be integers [N, K] with K a multiple of 8, "
            f"got {codes.dtype} {list(codes.shape)}"
        )
    if codes.numel() and not -8 <= int(codes.min()) <= int(codes.max()) <= 7:
        raise ValueError(f"pack_int4: codes must be from -8 to 7, got {codes.min()} to {codes.max()}")
    return join_nibbles(codes).view(torch.int32)


def unpack_fp4(packed: Tensor) -> Tensor:
    """The fp32 values [..., K] in bytes [..., K/2]: e2m1 nibbles, lowest first, with the sign in bit 3."""
    if packed.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise ValueError(f"unpack_fp4: packed must be uint8 or float4_e2m1fn_x2, got {packed.dtype}")
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[split_nibbles(packed).int()]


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
    return join_nibbles(torch.where(ties_down % 2 == 0, ties_down, ties_up) + 8 * values.signbit())
