"""MXFP4: e2m1 values, with a power of two for each 32 inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from decodeops.reference.codes import MXFP4_BLOCK

# The ends of the names of codes and scales: gpt-oss's, OpenAI's own files', and compressed-tensors'.
_SUFFIXES = (("_blocks", "_scales"), (".blocks", ".scales"), (".weight_packed", ".weight_scale"))


class Mxfp4Weight(NamedTuple):
    """Named as `fp4_gemv`, `dequantize_fp4` and `ExpertWeights` name their arguments."""

    weight: Tensor  # uint8 [N, K/2] or [E, N, K/2]
    weight_scales: Tensor  # uint8 [N, K/32] or [E, N, K/32]. s stands for 2^(s - 127), and 255 for NaN


def read_mxfp4(tensors: Mapping[str, Tensor], name: str) -> Mxfp4Weight:
    """Views of a checkpoint's matrix, or stack of experts, such as "model.layers.0.mlp.experts.down_proj".

    Raises:
        ValueError: The checkpoint has no MXFP4 tensors of that name, or their dtypes or shapes are wrong.
    """
    pairs = [(name + codes, name + scales) for codes, scales in _SUFFIXES]
    keys = next((pair for pair in pairs if all(key in tensors for key in pair)), None)
    if keys is None:
        raise ValueError(f"read_mxfp4: the checkpoint must have {' or '.join(map(' and '.join, pairs))}")
    codes, scales = (tensors[key] for key in keys)
    found = " and ".join(f"{each.dtype} {list(each.shape)}" for each in (codes, scales))
    if codes.shape == (*scales.shape, MXFP4_BLOCK // 2) and scales.dim() > 0:
        codes = codes.flatten(-2)
    if (
        codes.dtype != torch.uint8
        or scales.dtype not in (torch.uint8, torch.float8_e8m0fnu)
        or scales.dim() not in (2, 3)
        or codes.shape != (*scales.shape[:-1], scales.shape[-1] * MXFP4_BLOCK // 2)
    ):
        raise ValueError(
            f"read_mxfp4: {' and '.join(keys)} must be uint8 [..., N, K/32, 16] or [..., N, K/2], "
            f"and uint8 [..., N, K/32], got {found}"
        )
    return Mxfp4Weight(codes, scales.view(torch.uint8))
