"""The tensors of published checkpoints that a loader may leave out. Any other must be used, or refused."""

import re

from torch import Tensor

_SPARE = re.compile(
    r"""(^|\.)(
        rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached) | position_ids  # Made from the config
        | masked_bias  # The value that old releases of transformers masked with
        | (k|v|q|kv|prob)_(scale|zero_point) | k_proj\.k_bias | v_proj\.v_bias  # For an 8-bit KV cache
    )$""",
    re.VERBOSE,
)
# These are for quantising activations, which may stay in 16 bits. One for each channel may be a factor.
_ACTIVATION_SCALES = (
    "input_scale",
    "activation_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
)


def is_spare(name: str, tensor: Tensor) -> bool:
    """Whether a model that has no place for this tensor computes what the checkpoint defines without it."""
    kind = name.rpartition(".")[2]
    if kind == "bias":  # AutoGPTQ gives every layer one, and GPT-2's descendants call their causal mask so
        return tensor.dim() == 4 or not tensor.any()
    if kind in _ACTIVATION_SCALES:
        return tensor.numel() == 1
    return tensor.numel() == 0 or _SPARE.search(name) is not None
