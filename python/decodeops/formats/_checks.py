"""What every quantiser asks of its input."""

from torch import Tensor

from decodeops._dtypes import FLOATS

K_MULTIPLE = 32  # The GEMVs read weight rows in 16-byte pieces


def check_weight(caller: str, weight: Tensor, shapes: dict[int, str], multiple: int = K_MULTIPLE) -> None:
    """Raises unless the GEMVs could take `weight` once quantised. `shapes` names the allowed ranks."""
    if weight.dtype not in FLOATS:
        raise ValueError(f"{caller}: weight must be float16, bfloat16 or float32, got {weight.dtype}")
    if weight.dim() not in shapes or weight.numel() == 0 or weight.shape[-1] % multiple:
        raise ValueError(
            f"{caller}: weight must be a non-empty {' or '.join(shapes.values())} with K a multiple of "
            f"{multiple}, got {list(weight.shape)}"
        )
    if not weight.isfinite().all():
        raise ValueError(f"{caller}: weight must be finite, got NaN or infinity")


def check_group_size(caller: str, group_size: int | None, inputs: int) -> int:
    """Returns the size, which for None is a whole row."""
    if group_size is not None and (group_size <= 0 or group_size % K_MULTIPLE):
        raise ValueError(
            f"{caller}: group_size must be a positive multiple of {K_MULTIPLE} or None, got {group_size}"
        )
    return group_size or inputs
