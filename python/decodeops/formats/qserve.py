"""Converts the weights of QServe's W4A8 kernels, whose arguments give these theirs. Nothing is rounded."""

import torch
from torch import Tensor

from decodeops._dtypes import FLOATS
from decodeops.formats.int4 import Int4Weight
from decodeops.reference.codes import pack_int4, split_nibbles

_TILE = 32  # Codes are stored in tiles of this many outputs and inputs
_GROUP_SIZE = 128
_MIDDLE = 8  # Our codes and zero points are signed, and so smaller by this


def from_qserve_per_channel(kernel: Tensor, wscales: Tensor, w_szs: Tensor) -> Int4Weight:
    """The weight code * wscales - w_szs, as `gemv_int4` takes it.

    Args:
        kernel: int8 [N, K/2], in QServe's order. N and K are multiples of 32.
        wscales: Float [N].
        w_szs: Float [N]: a whole zero point times the scale, as rounded to this dtype.
    """
    caller = "from_qserve_per_channel"
    codes = _codes(caller, kernel, _TILE)
    outputs, inputs = codes.shape
    _check(caller, "wscales", wscales, FLOATS, outputs)
    _check(caller, "w_szs", w_szs, FLOATS, outputs)
    zeros = (w_szs.double() / wscales).nan_to_num(nan=0).round()
    is_whole = (zeros * wscales - w_szs).abs() <= torch.finfo(w_szs.dtype).eps * w_szs.abs()
    _check_zeros(caller, "w_szs", zeros, is_whole)
    return _weight(codes, wscales[:, None].clone(), zeros[:, None], inputs)


def from_qserve_per_group(kernel: Tensor, zeros: Tensor, scales_i8: Tensor, wscales: Tensor) -> Int4Weight:
    """The weight (code * scales_i8 + zeros) * wscales, as `gemv_int4` takes it, with fp32 scales.

    Args:
        kernel: int8 [N, K/2], in QServe's order. N is a multiple of 32, and K of 128.
        zeros: int8 [K/128, N], in QServe's order: minus a whole zero point times the scale, modulo 256.
        scales_i8: int8 [K/128, N], in QServe's order.
        wscales: Float [N].
    """
    caller = "from_qserve_per_group"
    codes = _codes(caller, kernel, _GROUP_SIZE)
    outputs, inputs = codes.shape
    _check(caller, "zeros", zeros, (torch.int8,), inputs // _GROUP_SIZE, outputs)
    _check(caller, "scales_i8", scales_i8, (torch.int8,), inputs // _GROUP_SIZE, outputs)
    _check(caller, "wscales", wscales, FLOATS, outputs)
    steps, offsets = _by_output(scales_i8), _by_output(zeros)

    # An offset may have wrapped. The true one leaves the middle of its group's values within int8.
    low, high = codes.unflatten(1, (-1, _GROUP_SIZE)).aminmax(dim=2)
    middle = (low + high) * steps // 2
    offsets = (middle + offsets).to(torch.int8) - middle
    zero_points = -offsets // steps.masked_fill(steps == 0, 1)
    _check_zeros(caller, "zeros", zero_points, zero_points * steps == -offsets)
    return _weight(codes, steps * wscales.float()[:, None], zero_points, _GROUP_SIZE)


def _codes(caller: str, kernel: Tensor, inputs_multiple: int) -> Tensor:
    """The unsigned codes [N, K]. A tile is stored as a warp's MMA fragments, in the order of the lanes."""
    is_matrix = kernel.dtype == torch.int8 and kernel.dim() == 2 and kernel.numel() > 0
    if not is_matrix or len(kernel) % _TILE or 2 * kernel.shape[1] % inputs_multiple:
        raise ValueError(
            f"{caller}: kernel must be a non-empty torch.int8 [N, K/2] with N a multiple of {_TILE} and K of "
            f"{inputs_multiple}, got {kernel.dtype} {list(kernel.shape)}"
        )
    # Within a tile, by their steps: outputs 1, inputs 4, inputs 16, outputs 8, inputs 1, outputs 16.
    tiles = split_nibbles(kernel).reshape(len(kernel) // _TILE, -1, 8, 4, 2, 2, 4, 2)
    return tiles.permute(0, 7, 5, 2, 1, 4, 3, 6).reshape(len(kernel), -1)


def _by_output(stored: Tensor) -> Tensor:
    """From [groups, N], with each tile's outputs in the order 0, 8, 16, 24, 1, 9, ..., to [N, groups]."""
    return stored.unflatten(1, (-1, 8, 4)).transpose(2, 3).flatten(1).T.int()


def _weight(codes: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> Int4Weight:
    signed_zeros = (zeros - _MIDDLE).to(torch.int8).contiguous()
    weight = pack_int4(codes.to(torch.int8) - _MIDDLE)
    return Int4Weight(weight, scales.detach().contiguous(), signed_zeros, group_size)


def _check(caller: str, name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], *shape: int) -> None:
    if tensor.dtype not in dtypes or tensor.shape != shape:
        raise ValueError(
            f"{caller}: {name} must be {' or '.join(map(str, dtypes))} {list(shape)}, "
            f"got {tensor.dtype} {list(tensor.shape)}"
        )


def _check_zeros(caller: str, name: str, zeros: Tensor, is_whole: Tensor) -> None:
    int8 = torch.iinfo(torch.int8)
    least, most = int8.min + _MIDDLE, int8.max + _MIDDLE
    wrong = ~is_whole | (zeros < least) | (zeros > most)
    if wrong.any():
        raise ValueError(
            f"{caller}: {name} must be the scales times whole zero points from {least} to {most}, "
            f"got another value for output {int(wrong.nonzero()[0, 0])}"
        )
