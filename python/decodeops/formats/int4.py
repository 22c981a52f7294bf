"""INT4: signed 4-bit codes, with a scale and an optional zero point for each group of inputs."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from decodeops.formats._checks import K_MULTIPLE, check_group_size, check_weight
from decodeops.reference.codes import pack_int4

# What the search keeps of a group's range. Above 1 it can still find a grid that fits the values better.
_RANGE_FRACTIONS = [percent / 100 for percent in range(60, 106)]
_USUAL_GROUP_SIZE = 128
_SLICE_ELEMENTS = 2**22  # Rows are quantised in slices, which bounds the fp32 temporaries


class Int4Weight(NamedTuple):
    """Named as `gemv_int4` and `dequantize_int4` name their arguments."""

    weight: Tensor  # int32 [N, K/8]
    scales: Tensor  # [N, groups]
    zeros: Tensor | None  # int8 [N, groups]
    group_size: int
    x_perm: Tensor | None = None  # int32 [K]: the input that each packed column meets


class _Grid(NamedTuple):
    """The 16 values that each group can take. Both tensors are fp32 [rows, groups, 1]."""

    scales: Tensor
    zeros: Tensor
    limit: float  # Values beyond it would come back as infinity, so their codes stay idle

    def nearest_codes(self, groups: Tensor) -> Tensor:
        reach = (self.limit / self.scales.double().abs()).floor().float()
        least, most = (self.zeros - reach).clamp(min=-8), (self.zeros + reach).clamp(max=7)
        return (groups / _nonzero(self.scales)).round_().add_(self.zeros).clamp_(least, most)

    def squared_error(self, groups: Tensor, unit: Tensor) -> Tensor:
        """In multiples of `unit`, so that the squares neither overflow nor vanish."""
        errors = self.nearest_codes(groups).sub_(self.zeros).mul_(self.scales).sub_(groups)
        return errors.div_(unit).square_().sum(dim=2, keepdim=True)


def quantize_int4(
    weight: Tensor,
    group_size: int | Literal["auto"] | None = "auto",
    symmetric: bool = True,
    *,
    search: bool = False,
) -> Int4Weight:
    """Rounds a finite matrix [N, K] to INT4. The scales take its dtype.

    Args:
        weight: fp16, bf16 or fp32, with K a multiple of 32.
        group_size: A multiple of 32, or None for one group per row. The last group may be short, unless
            the ops would then infer another size from the shapes. "auto" is 128, or 96 where that is so.
        symmetric: Map a group's largest magnitude to 7, with no zero point. Otherwise map its range,
            widened to hold 0, onto all 16 codes.
        search: Also try clipped ranges, and give each group the one with the least squared error.
    """
    check_weight("quantize_int4", weight, {2: "[N, K]"})
    inputs = weight.shape[1]
    if group_size == "auto":
        group_size = _mistaken_size(_USUAL_GROUP_SIZE, inputs) or _USUAL_GROUP_SIZE
    size = check_group_size("quantize_int4", group_size, inputs)
    if mistaken := _mistaken_size(size, inputs):
        raise ValueError(
            f"quantize_int4: group_size must be one that the shapes cannot misstate, got {size}, whose "
            f"scales at K = {inputs} look like those of {mistaken}: use {mistaken}, which is as small"
        )
    return round_to_int4(weight, size, symmetric, search)


def _mistaken_size(group_size: int, inputs: int) -> int | None:
    """The wrong size, if any, that an op would infer as K / groups when it is not given `group_size`."""
    groups = -(-inputs // group_size)
    is_mistaken = groups > 1 and inputs % group_size != 0 and inputs % (groups * K_MULTIPLE) == 0
    return inputs // groups if is_mistaken else None


def with_inferable_groups(packed: Int4Weight) -> Int4Weight:
    """The same values, in smaller groups if an op that is not given `group_size` would infer a wrong one."""
    inputs = 8 * packed.weight.shape[1]
    if not _mistaken_size(packed.group_size, inputs):
        return packed
    return regroup(packed, math.gcd(packed.group_size, inputs))


def regroup(packed: Int4Weight, size: int) -> Int4Weight:
    """The same values in groups of `size`, none of which may straddle two of the present ones."""
    inputs = 8 * packed.weight.shape[1]
    groups = torch.arange(0, inputs, size, device=packed.scales.device) // packed.group_size
    zeros = None if packed.zeros is None else packed.zeros[:, groups]
    return packed._replace(scales=packed.scales[:, groups], zeros=zeros, group_size=size)


def round_to_int4(weight: Tensor, group_size: int, symmetric: bool, search: bool) -> Int4Weight:
    """`quantize_int4` of checked arguments. Any group size will do for a caller that always passes it on."""
    inputs = weight.shape[1]
    words, scales, zeros = [], [], []
    for rows in weight.detach().split(max(_SLICE_ELEMENTS // inputs, 1)):
        # Every grid holds 0, so padding the last group with zeros changes nothing.
        groups = F.pad(rows.float(), (0, -inputs % group_size)).unflatten(1, (-1, group_size))
        grid = _choose_grid(groups, weight.dtype, symmetric, search)
        words.append(pack_int4(grid.nearest_codes(groups).flatten(1)[:, :inputs].to(torch.int8)))
        scales.append(grid.scales[..., 0].to(weight.dtype))
        zeros.append(grid.zeros[..., 0].to(torch.int8))
    return Int4Weight(
        torch.cat(words), torch.cat(scales), None if symmetric else torch.cat(zeros), group_size
    )


def _choose_grid(groups: Tensor, dtype: torch.dtype, symmetric: bool, search: bool) -> _Grid:
    low, high = groups.amin(dim=2, keepdim=True).clamp(max=0), groups.amax(dim=2, keepdim=True).clamp(min=0)
    largest = torch.maximum(-low, high)
    limit, roundoff = torch.finfo(dtype).max, 2 * torch.finfo(dtype).eps

    def grid_with(step: Tensor, fraction: float = 1) -> _Grid:
        scales = (fraction * step).to(dtype).float()  # Judged as they will be stored
        if symmetric:
            return _Grid(scales, torch.zeros_like(scales), limit)
        return _Grid(scales, (-8 - (fraction * low / _nonzero(scales)).round()).clamp(-8, 7), limit)

    step = largest / 7 if symmetric else high / 15 - low / 15
    # Next to the limit, a scale that was rounded up would put the extreme's code out of reach.
    step = step.where(largest < limit * (1 - roundoff), step * (1 - roundoff))
    best = grid_with(step)
    if not search:
        return best

    if symmetric:  # A negative scale turns the spare code, -8, towards a positive extreme
        step = step.where(-low >= high, -step)
    unit = _nonzero(largest)
    least_error = best.squared_error(groups, unit)
    for fraction in _RANGE_FRACTIONS:
        grid = grid_with(step, fraction)
        error = grid.squared_error(groups, unit)
        is_better = error < least_error
        best = _Grid(
            grid.scales.where(is_better, best.scales), grid.zeros.where(is_better, best.zeros), limit
        )
        least_error = error.where(is_better, least_error)
    return best


def _nonzero(divisors: Tensor) -> Tensor:
    return divisors.masked_fill(divisors == 0, 1)
