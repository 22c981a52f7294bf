"""Which of the engines' gated delta layers go to `gated_delta_decode`.

It takes the place of their convolution and their state update. The gated norm stays in the model's own code.
"""

import torch
from torch import Tensor

from decodeops.integrations._fallback import first_unsupported
from decodeops.reference.gated_delta import TAPS

_MAX_HEAD_SIZE = 128


def unsupported(
    conv_weight: Tensor,
    activation: str,
    head_sizes: tuple[int, int],
    conv_state_dtype: torch.dtype,
    state_dtype: torch.dtype,
    features: dict[str, object],
) -> str | None:
    """Why a layer stays with its engine, if it has one of these features or another that the op lacks."""
    dtype, taps = conv_weight.dtype, conv_weight.shape[-1]
    features = features | {
        f"a convolution of {taps} taps under {activation}": taps != TAPS
        or activation not in ("silu", "swish"),
        f"a state of {list(head_sizes)}": any(size % 8 or size > _MAX_HEAD_SIZE for size in head_sizes),
        f"a {conv_state_dtype} convolution state": conv_state_dtype != dtype,
        f"a {state_dtype} state": state_dtype not in (dtype, torch.float32),
    }
    return first_unsupported(features)
